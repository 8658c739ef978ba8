# `gpupoolctl run --pool` on the fake driver. The tests are one program, which is also the program of their jobs.
if(NOT TARGET gpupool-preload)
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(test_pooled ${sources})
target_compile_definitions(test_pooled PRIVATE TESTED_LIBRARY="$<TARGET_FILE:${tested_preload}>")
gpupool_use_targets(test_pooled gpupool-test-support gpupool-client PkgConfig::CMOCKA cuda-header fakecuda fakenvml
    gpupoold gpupoolctl)
add_dependencies(test_pooled gpupool-preload ${tested_preload})

foreach(kind ipc vmm)
    gpupool_add_test(pooled/${kind} test_pooled "preload;${kind}" GPUPOOL_TEST_DEVICE=${kind}
        LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
endforeach()
