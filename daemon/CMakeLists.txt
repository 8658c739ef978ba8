pkg_check_modules(LIBEVENT REQUIRED IMPORTED_TARGET GLOBAL libevent_core)
pkg_check_modules(LIBSYSTEMD REQUIRED IMPORTED_TARGET GLOBAL libsystemd)

add_subdirectory(config)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/daemon/(config/[^/]*|main\\.c)$")

# All but main(), for unit tests and fuzzers too.
add_library(gpupool-daemon-internal STATIC ${sources})
target_link_libraries(gpupool-daemon-internal PUBLIC gpupool-config PkgConfig::LIBEVENT PkgConfig::LIBSYSTEMD Threads::Threads)

add_executable(gpupoold main.c)
target_link_libraries(gpupoold PRIVATE gpupool-daemon-internal)
install(TARGETS gpupoold)
