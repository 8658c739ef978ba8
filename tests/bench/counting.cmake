# The benchmark `counting` times a program on a driver that does nothing. The fake driver serves its daemon.
if(NOT TARGET gpupool-preload)
    return()
endif()

add_library(idle-driver SHARED counting/idle_driver.c)
set_target_properties(idle-driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/idle-driver)
add_executable(counted-program counting/program.c)
target_link_libraries(idle-driver PUBLIC cuda-header)
target_link_libraries(counted-program PRIVATE idle-driver gpupool-proto)
# An RPATH, unlike a RUNPATH, comes before the fake driver's folder on LD_LIBRARY_PATH.
target_link_options(counted-program PRIVATE LINKER:--disable-new-dtags)
foreach(target idle-driver counted-program)
    target_compile_options(${target} PRIVATE -fno-sanitize=all)
    target_link_options(${target} PRIVATE -fno-sanitize=all)
endforeach()
add_dependencies(gpupool-bench counted-program gpupool-preload)

add_test(NAME bench/counting COMMAND gpupool-bench --quick counting)
set_tests_properties(bench/counting PROPERTIES LABELS "bench;vmm" ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
