file(GLOB sources CONFIGURE_DEPENDS core/*.c)

# Only pip builds the extension. Elsewhere it is just entered in compile_commands.json, for clang-tidy and editors.
if(NOT SKBUILD)
    add_library(python-core OBJECT EXCLUDE_FROM_ALL ${sources})
    return()
endif()

# The wheel. The package's folder is the install prefix: it gets _core, bin/ with the programs, and lib/.
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

# The loader knows a library by its SONAME, so a C plug-in and the extension both use the copy that was loaded first.
add_library(_core MODULE ${sources})
set_target_properties(_core PROPERTIES PREFIX "" SUFFIX .abi3.so INSTALL_RPATH $ORIGIN/lib)
target_link_libraries(_core PRIVATE Python::SABIModule gpupool-client Threads::Threads)

# A wheel holds no symbolic links, so the library's file is named after its SONAME.
get_target_property(soversion gpupool-client SOVERSION)
set_target_properties(gpupool-client PROPERTIES VERSION ${soversion})

# An RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH, which may name another release of the library.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)

if(TARGET gpupool-preload)
    install(TARGETS gpupool-preload LIBRARY DESTINATION lib)
endif()

install(TARGETS _core DESTINATION .)
install(TARGETS gpupool-client LIBRARY DESTINATION lib NAMELINK_SKIP)
install(CODE "set(programs $<TARGET_FILE:gpupoold> $<TARGET_FILE:gpupoolctl>)")
install(SCRIPT carry_licences.cmake)
