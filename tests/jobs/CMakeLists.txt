# What `gpupoolctl run` counts, refuses and guarantees, on the fake driver.
if(NOT TARGET gpupool-preload)
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(test_jobs ${sources} ${PROJECT_SOURCE_DIR}/client/preload/address_table.c
    ${PROJECT_SOURCE_DIR}/client/lib/pool/spin.c)
target_link_libraries(test_jobs PRIVATE gpupool-test-support gpupool-client cuda-header PkgConfig::CMOCKA)
add_dependencies(test_jobs gpupoold gpupoolctl gpupool-preload ${tested_preload} fakenvml jobs-module)

add_library(jobs-module MODULE module/module.c)
target_compile_definitions(test_jobs PRIVATE MODULE_PATH="$<TARGET_FILE:jobs-module>")
target_link_options(test_jobs PRIVATE LINKER:--export-dynamic)

# Many of the tests spend a second or two waiting for one of the daemon's timers. Most of their processes are killed at
# the end, so ThreadSanitizer must not keep its verdict for the exit.
gpupool_add_test(jobs/counting test_jobs jobs GPUPOOL_TEST_DEVICE=vmm GPUPOOL_TEST_JOBS=8
    LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda> TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0)
