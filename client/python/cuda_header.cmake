# Included after project(). Points the search for cuda.h at the copy among the wheel's build requirements.
foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
    list(APPEND CUDAToolkit_ROOT ${prefix}/nvidia/cuda_runtime)
endforeach()
