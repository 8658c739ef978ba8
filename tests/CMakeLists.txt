# docs/contributing/testing.md describes the kinds of test.

# A program takes from this archive only what it uses, so a benchmark needs neither cmocka nor the harness's main().
file(GLOB sources CONFIGURE_DEPENDS support/*.c)
add_library(gpupool-test-support STATIC ${sources})
target_include_directories(gpupool-test-support PRIVATE ${CMOCKA_INCLUDE_DIRS})
target_link_libraries(gpupool-test-support PUBLIC gpupool-proto)

target_compile_definitions(gpupool-test-support PRIVATE TESTED_PRELOAD="lib${tested_preload}.so")
if(TARGET gpupool-preload)
    add_dependencies(gpupool-test-support gpupool-preload ${tested_preload})
endif()

function(gpupool_add_test name program label)
    add_test(NAME ${name} COMMAND ${program})
    set_tests_properties(${name} PROPERTIES LABELS "${label}" ENVIRONMENT "${ARGN}" SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

function(gpupool_use_targets program)
    foreach(target IN LISTS ARGN)
        if(TARGET ${target})
            get_target_property(type ${target} TYPE)
            if(type STREQUAL "EXECUTABLE")
                add_dependencies(${program} ${target})
            else()
                target_link_libraries(${program} PRIVATE ${target})
            endif()
        endif()
    endforeach()
endfunction()

file(GLOB sources CONFIGURE_DEPENDS unit/test_*.c)
foreach(source IN LISTS sources)
    get_filename_component(file ${source} NAME_WE)
    string(REGEX REPLACE "^test_" "" name ${file})
    add_executable(unit_${name} ${source})
    gpupool_use_targets(unit_${name} gpupool-test-support gpupool-ctl-internal gpupool-daemon-internal gpupool-config
        gpupool-client-internal PkgConfig::CMOCKA)
    gpupool_add_test(unit/${name} unit_${name} unit)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS system/test_*.c)
foreach(source IN LISTS sources)
    get_filename_component(program ${source} NAME_WE)
    string(REGEX REPLACE "^test_" "" name ${program})
    add_executable(${program} ${source})
    gpupool_use_targets(${program} gpupool-test-support gpupool-client PkgConfig::CMOCKA gpupoold gpupoolctl)
    set_property(GLOBAL APPEND PROPERTY GPUPOOL_SYSTEM_TESTS ${program})

    gpupool_add_test(system/${name}/host ${program} "system;host" GPUPOOL_TEST_DEVICE=host)
    if(TARGET fakecuda)
        add_dependencies(${program} fakecuda)
        foreach(kind ipc vmm)
            gpupool_add_test(system/${name}/${kind} ${program} "system;${kind}" GPUPOOL_TEST_DEVICE=${kind}
                LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
        endforeach()
    endif()
endforeach()

gpupool_add_test(unit/layers ${CMAKE_CURRENT_SOURCE_DIR}/unit/layers unit)

foreach(folder cli gvisor model install systemd)
    add_subdirectory(${folder})
endforeach()
