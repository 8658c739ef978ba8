# `ctest -C long -L model` adds the slower checks, and those that show that the model can fail.
find_program(GPUPOOL_SPIN spin)
if(NOT GPUPOOL_SPIN OR GPUPOOL_SANITIZE)
    message(STATUS "gpupool: the model of channels is checked only with spin installed, and not in a sanitized build")
    return()
endif()

function(add_model_test name)
    add_test(NAME model/${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${ARGN})
    set_tests_properties(model/${name} PROPERTIES LABELS model TIMEOUT 900)
endfunction()

add_model_test(broadcast holds)
add_model_test(queue holds -DQUEUE)
add_model_test(latest holds -DLATEST)

add_model_test(broadcast/two-crashes holds -DCRASHES=2 CONFIGURATIONS long)
add_model_test(queue/two-crashes holds -DQUEUE -DCRASHES=2 CONFIGURATIONS long)
add_model_test(latest/two-crashes holds -DLATEST -DCRASHES=2 CONFIGURATIONS long)
foreach(step MEND SECOND_LOOK FORCED_WAKE FLAG_FIRST)
    add_model_test(without/${step} fails -DWITHOUT_${step} CONFIGURATIONS long)
endforeach()
