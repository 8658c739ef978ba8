# A sanitized library needs its runtime in the program too, which is not what users link.
if(NOT GPUPOOL_SANITIZE)
    add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
    add_test(NAME install/configure COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/configure)
endif()
