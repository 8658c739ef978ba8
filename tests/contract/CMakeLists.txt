# What gpupool assumes of the driver, and what it would like to know of it. docs/contributing/gpu.md describes both.
if(NOT GPUPOOL_HAVE_CUDA)
    return()
endif()

add_library(contract-peer OBJECT peer.c steps.c)
target_link_libraries(contract-peer PUBLIC gpu-test-support)

file(GLOB sources CONFIGURE_DEPENDS test_*.c)
add_executable(driver-contract ${sources})
target_link_libraries(driver-contract PRIVATE contract-peer gpupool-test-support gpupool-client PkgConfig::CMOCKA)
add_dependencies(driver-contract fakenvml)

file(GLOB sources CONFIGURE_DEPENDS questions/*.c)
add_executable(driver-questions ${sources})
target_link_libraries(driver-questions PRIVATE contract-peer)

set(on_fake GPUPOOL_TEST_DEVICE=vmm LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
gpupool_add_test(contract/clauses driver-contract contract ${on_fake})
# As on hardware, where tests that run at the same time see each other in the GPU's free memory.
if(NOT GPUPOOL_SANITIZE)
    gpupool_add_test(contract/clauses-on-one-gpu driver-contract contract ${on_fake} GPUPOOL_TEST_SHARED_FAKE=1
        GPUPOOL_TEST_JOBS=8)
endif()
gpupool_add_test(contract/questions driver-questions contract ${on_fake})
