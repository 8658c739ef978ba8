# Fails the Nth call, for every N. docs/contributing/testing.md describes it.
if(GPUPOOL_SANITIZE MATCHES thread)
    return() # ThreadSanitizer lets nothing come between it and malloc
endif()

add_library(fault-injector MODULE injector.c)
set_target_properties(fault-injector PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_compile_options(fault-injector PRIVATE -fno-sanitize=all -fno-builtin -U_FORTIFY_SOURCE)
target_link_options(fault-injector PRIVATE -fno-sanitize=all)

add_executable(gpupool-faults job.c main.c scenarios.c sweep.c)
gpupool_use_targets(gpupool-faults gpupool-test-support gpupool-client PkgConfig::CMOCKA gpupoold gpupoolctl)
add_dependencies(gpupool-faults fault-injector)

include(../proof.cmake)
if(GPUPOOL_SANITIZE)
    gpupool_add_proof(faults gpupool-faults --step 97 */heap/*/once)
else()
    gpupool_add_proof(faults gpupool-faults --step 97)
endif()
