pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET GLOBAL jansson)
pkg_check_modules(SMARTCOLS REQUIRED IMPORTED_TARGET GLOBAL smartcols)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)

# All but main(), for unit tests and fuzzers too.
add_library(gpupool-ctl-internal STATIC ${sources})
target_link_libraries(gpupool-ctl-internal PUBLIC gpupool-client-internal PkgConfig::JANSSON PkgConfig::SMARTCOLS)

add_executable(gpupoolctl main.c)
target_link_libraries(gpupoolctl PRIVATE gpupool-ctl-internal)
install(TARGETS gpupoolctl)
