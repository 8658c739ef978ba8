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

# A rehearsal checks each benchmark's results, and none of its times.
foreach(benchmark batches churn handoff idle lease many reclaim replay request survivors threads turns)
    add_test(NAME bench/${benchmark}/host COMMAND gpupool-bench --quick ${benchmark})
    set_tests_properties(bench/${benchmark}/host PROPERTIES LABELS "bench;host")
endforeach()
if(TARGET fakecuda)
    add_dependencies(gpupool-bench fakecuda)
    foreach(kind ipc vmm)
        foreach(benchmark churn handoff lease reclaim replay survivors turns)
            add_test(NAME bench/${benchmark}/${kind} COMMAND gpupool-bench --quick --device 0 --sharing ${kind} ${benchmark})
            set_tests_properties(bench/${benchmark}/${kind} PROPERTIES
                LABELS "bench;${kind}" ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
        endforeach()
    endforeach()
endif()
