file(GLOB sources CONFIGURE_DEPENDS core/*.c)

# Only pip builds the extension. Elsewhere it is just entered in compile_commands.json, for clang-tidy and editors.
if(NOT SKBUILD)
    add_library(python-core OBJECT EXCLUDE_FROM_ALL ${sources})
    target_link_libraries(python-core PRIVATE gpupool-client-internal)
    return()
endif()

# The wheel. The package's folder is the install prefix: it gets _core, bin/ with the programs, and lib/.
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

add_library(_core MODULE ${sources})
set_target_properties(_core PROPERTIES PREFIX "" SUFFIX .abi3.so INSTALL_RPATH $ORIGIN/lib)
target_link_libraries(_core PRIVATE
    Python::SABIModule -Wl,--whole-archive gpupool-client-internal -Wl,--no-whole-archive)
# A program may have libgpupool-client loaded too: neither copy may call into the other.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

# An RPATH, unlike a RUNPATH, also serves the libraries of the libraries.
set_target_properties(gpupoold gpupoolctl PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
foreach(target _core gpupoold gpupoolctl)
    target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

install(TARGETS _core DESTINATION .)
install(CODE "set(programs $<TARGET_FILE:gpupoold> $<TARGET_FILE:gpupoolctl>)")
install(SCRIPT carry_libraries.cmake)
