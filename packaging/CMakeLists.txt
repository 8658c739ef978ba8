# What `cmake --install` installs, apart from the programs, which install themselves.
include(CMakePackageConfigHelpers)

set(cmake_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gpupool)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(made ${CMAKE_CURRENT_BINARY_DIR})

# Fills in NAME.in while installing, since `cmake --install --prefix` may change the paths that it names.
function(install_template template destination)
    get_filename_component(name ${template} NAME_WLE)
    install(CODE "
        set(prefix \"\${CMAKE_INSTALL_PREFIX}\")
        cmake_path(ABSOLUTE_PATH prefix)
        set(version \"${PROJECT_VERSION}\")
        set(description \"${PROJECT_DESCRIPTION}\")
        cmake_path(APPEND prefix \"${CMAKE_INSTALL_BINDIR}\" OUTPUT_VARIABLE bindir)
        cmake_path(APPEND prefix \"${CMAKE_INSTALL_LIBDIR}\" OUTPUT_VARIABLE libdir)
        cmake_path(APPEND prefix \"${CMAKE_INSTALL_INCLUDEDIR}\" OUTPUT_VARIABLE includedir)
        configure_file(\"${here}/${template}\" \"${made}/${destination}/${name}\" @ONLY)")
    install(FILES ${made}/${destination}/${name} DESTINATION ${destination})
endfunction()

# The library
set_target_properties(gpupool-client PROPERTIES EXPORT_NAME client)
set_target_properties(gpupool-client-static PROPERTIES EXPORT_NAME client-static)
install(TARGETS gpupool-client gpupool-client-static EXPORT gpupool)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/gpupool TYPE INCLUDE)
install(EXPORT gpupool NAMESPACE gpupool:: FILE gpupool-config.cmake DESTINATION ${cmake_dir})
write_basic_package_version_file(gpupool-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${made}/gpupool-config-version.cmake DESTINATION ${cmake_dir})
install_template(gpupool-client.pc.in ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# What `gpupoolctl run` preloads. Nothing links to it, so it is in a folder that the loader does not search.
if(TARGET gpupool-preload)
    install(TARGETS gpupool-preload LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/gpupool)
endif()

# The service
install_template(systemd/gpupoold.service.in lib/systemd/system)
install(FILES systemd/gpupoold.socket systemd/gpupool-nvidia.service DESTINATION lib/systemd/system)
install_template(systemd/user/gpupoold.service.in lib/systemd/user)
install(FILES systemd/user/gpupoold.socket DESTINATION lib/systemd/user)
install(FILES systemd/gpupool.sysusers DESTINATION lib/sysusers.d RENAME gpupool.conf)

# A reference copy: installing never touches the machine's own config.
install(FILES gpupool.conf DESTINATION ${CMAKE_INSTALL_DATADIR}/gpupool)

install(FILES completion/gpupoolctl.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
    RENAME gpupoolctl)
install(FILES completion/gpupoold.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
    RENAME gpupoold)
install(FILES completion/gpupool-exporter.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
    RENAME gpupool-exporter)
install(FILES completion/gpupoolctl.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions RENAME _gpupoolctl)

find_program(SCDOC scdoc)
if(SCDOC)
    file(GLOB pages CONFIGURE_DEPENDS man/*.scd)
    foreach(source IN LISTS pages)
        get_filename_component(page ${source} NAME_WLE)
        string(REGEX MATCH "[0-9]$" section ${page})
        add_custom_command(OUTPUT ${page} COMMAND ${SCDOC} < ${source} > ${page} DEPENDS ${source})
        install(FILES ${made}/${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
        list(APPEND manual ${page})
    endforeach()
    add_custom_target(man ALL DEPENDS ${manual})
else()
    message(STATUS "gpupool: no man pages, since scdoc is missing")
endif()
