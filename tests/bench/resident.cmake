# The benchmark `resident` puts a thin driver in front of the fake, which then needs another name.
if(NOT TARGET fakecuda)
    return()
endif()

add_library(fakecuda-behind SHARED $<TARGET_OBJECTS:fakecuda>)
target_link_libraries(fakecuda-behind PRIVATE Threads::Threads)
target_link_options(fakecuda-behind PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete)

add_library(thin-driver SHARED resident/thin_driver.c)
target_link_libraries(thin-driver PRIVATE fakecuda-behind cuda-header ${CMAKE_DL_LIBS})
target_link_options(thin-driver PRIVATE LINKER:--no-as-needed)
set_target_properties(thin-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 BUILD_RPATH_USE_ORIGIN ON)
set_target_properties(thin-driver fakecuda-behind PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/thin-driver)
add_dependencies(gpupool-bench thin-driver)

foreach(benchmark resident switch)
    add_test(NAME bench/${benchmark} COMMAND gpupool-bench --quick ${benchmark})
    set_tests_properties(bench/${benchmark} PROPERTIES
        LABELS "bench;vmm" ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
endforeach()
