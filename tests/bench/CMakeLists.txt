# Every source here is part of gpupool-bench, and every *.cmake file may add to that target.
pkg_check_modules(BENCH_JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(gpupool-bench ${sources})
target_link_libraries(gpupool-bench PRIVATE gpupool-test-support PkgConfig::BENCH_JANSSON m)
gpupool_use_targets(gpupool-bench gpupool-client gpupoold gpupoolctl)

file(GLOB fragments CONFIGURE_DEPENDS *.cmake)
foreach(fragment IN LISTS fragments)
    include(${fragment})
endforeach()
