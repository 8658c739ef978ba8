pkg_check_modules(INIH REQUIRED IMPORTED_TARGET GLOBAL inih)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(gpupool-config STATIC ${sources})
target_compile_definitions(gpupool-config PUBLIC CONFIG_DEFAULT_FILE="${CMAKE_INSTALL_FULL_SYSCONFDIR}/gpupool/gpupool.conf")
target_link_libraries(gpupool-config PUBLIC gpupool-proto PRIVATE PkgConfig::INIH)
