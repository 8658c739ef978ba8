# How programs reach the preloaded library's hooks. These tests run outside a job, where a hook only calls the driver.
if(NOT TARGET gpupool-preload)
    return()
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_SKIP_BUILD_RPATH ON)

add_library(preload-signatures OBJECT signatures.c)
target_link_libraries(preload-signatures PRIVATE cuda-header)
add_custom_target(preload-helpers ALL DEPENDS preload-signatures gpupool-preload ${tested_preload} gpupool-client fakecuda)

function(add_helper_program name source)
    add_executable(preload-${name} ${source})
    target_link_options(preload-${name} PRIVATE -pie)
    target_link_libraries(preload-${name} PRIVATE ${ARGN} ${CMAKE_DL_LIBS})
    add_dependencies(preload-helpers preload-${name})
endfunction()

# A sanitizer calls the hooks of dlsym while it starts. They pass its RTLD_NEXT on by a tail call, which needs -O2.
function(add_helper_library name source)
    add_library(preload-${name} SHARED ${source})
    set_target_properties(preload-${name} PROPERTIES OUTPUT_NAME ${name})
    target_compile_definitions(preload-${name} PRIVATE NAME="${name}" ${ARGN})
    target_compile_options(preload-${name} PRIVATE -fno-sanitize=all -O2)
    target_link_options(preload-${name} PRIVATE -fno-sanitize=all LINKER:-Bsymbolic-functions LINKER:--no-as-needed)
    target_link_libraries(preload-${name} PRIVATE cuda-header ${CMAKE_DL_LIBS})
    add_dependencies(preload-helpers preload-${name})
endfunction()

function(add_stub name folder library)
    add_helper_library(${name} stub_driver.c ${ARGN})
    set_target_properties(preload-${name} PROPERTIES OUTPUT_NAME ${library} SOVERSION 1
        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
endfunction()

add_stub(cuda stubs cuda)
add_stub(nvml stubs nvidia-ml NVML)
add_stub(future future cuda FUTURE)

add_helper_library(tool-next tool.c)
add_helper_library(tool-handle tool.c BY_HANDLE)
add_helper_library(tool-dlsym tool.c HOOKS_DLSYM BY_HANDLE)
add_helper_library(tool-hidden tool.c HOOKS_DLSYM HIDDEN)
add_helper_library(first library.c)
add_helper_library(second library.c)
add_helper_library(namesake library.c NAMESAKE)
add_helper_library(plugin library.c)
add_helper_library(early library.c EARLY)
target_link_libraries(preload-plugin PRIVATE preload-cuda)
target_link_libraries(preload-early PRIVATE preload-cuda)

add_helper_program(probe probe.c)
add_helper_program(linked probe.c preload-cuda)
target_link_options(preload-linked PRIVATE LINKER:--no-as-needed)
add_helper_program(lookups lookups.c)

find_library(GPUPOOL_CUDART cudart_static HINTS ${GPUPOOL_CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib64 lib)
find_library(GPUPOOL_CUDART_SHARED cudart HINTS ${GPUPOOL_CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib64 lib)
if(GPUPOOL_CUDART AND GPUPOOL_CUDART_SHARED AND EXISTS ${GPUPOOL_CUDA_INCLUDE_DIR}/crt/host_defines.h)
    add_helper_library(observer observer.c)
    add_helper_program(runtime-static runtime.c cuda-header ${GPUPOOL_CUDART} Threads::Threads rt)
    add_helper_program(runtime-per-thread runtime.c cuda-header ${GPUPOOL_CUDART} Threads::Threads rt)
    target_compile_definitions(preload-runtime-per-thread PRIVATE CUDA_API_PER_THREAD_DEFAULT_STREAM)
    add_helper_program(runtime-shared runtime.c cuda-header ${GPUPOOL_CUDART_SHARED})
    set_target_properties(preload-runtime-shared PROPERTIES SKIP_BUILD_RPATH OFF)
endif()

gpupool_add_test(preload/interposition "${PYTEST};-q;-rs;-p;no:cacheprovider;${CMAKE_CURRENT_SOURCE_DIR}" preload
    GPUPOOL_BUILD_DIR=${PROJECT_BINARY_DIR} GPUPOOL_CUDA_INCLUDE_DIR=${GPUPOOL_CUDA_INCLUDE_DIR}
    GPUPOOL_TESTED_PRELOAD=$<TARGET_FILE:${tested_preload}> PYTHONDONTWRITEBYTECODE=1)
