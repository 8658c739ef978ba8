# Random work under random kills. docs/proof.md describes it.
add_executable(gpupool-chaos main.c board.c bundles.c exec.c jobs.c worker.c)
gpupool_use_targets(gpupool-chaos gpupool-test-support gpupool-client PkgConfig::CMOCKA gpupoold)

include(../proof.cmake)
if(GPUPOOL_SANITIZE)
    gpupool_add_proof(chaos gpupool-chaos --clients 8 --kills 40 --daemon-kills 2)
else()
    gpupool_add_proof(chaos gpupool-chaos --clients 16 --kills 100 --daemon-kills 4)
    if(TARGET fakecuda)
        gpupool_add_test(chaos/auto "gpupool-chaos;--clients;16;--kills;100;--daemon-kills;4;--seed;2" "proof;vmm"
            GPUPOOL_TEST_DEVICE=auto LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
    endif()
endif()

if(TARGET gpupool-preload)
    add_executable(gpupool-chaos-limits limits.c)
    gpupool_use_targets(gpupool-chaos-limits gpupool-test-support gpupool-client PkgConfig::CMOCKA gpupoold gpupoolctl)
    add_dependencies(gpupool-chaos-limits fakecuda)
    gpupool_add_test(chaos/limits "gpupool-chaos-limits;150" "proof;vmm"
        GPUPOOL_TEST_DEVICE=vmm LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
endif()
