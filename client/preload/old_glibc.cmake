# The library is loaded into the programs of containers, whose glibc may be much older than the one that it is built with.
# So it asks for nothing that glibc 2.17 lacks. tests/preload/test_needs.py names any function that is missing here.

# glibc 2.34 moved the functions of libdl and libpthread to libc, under a new version. An older loader looks for each one
# in the library that it was linked from. So the linker is given an empty stand-in for each of the two as they were.
# Each argument after the SONAME is a version on x86-64, a colon, and functions. On AArch64 they all have version 2.17.
function(gpupool_link_stand_in target soname)
    set(versions "")
    foreach(group IN LISTS ARGN)
        string(REGEX MATCHALL "[^: ]+" functions "${group}")
        list(POP_FRONT functions version)
        if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
            set(version 2.17)
        endif()
        list(APPEND versions ${version})
        foreach(function IN LISTS functions)
            string(APPEND source "void ${function}(void) {}\n")
            string(APPEND with_${version} "${function}; ")
        endforeach()
    endforeach()
    list(REMOVE_DUPLICATES versions)
    foreach(version IN LISTS versions)
        string(APPEND script "GLIBC_${version} { ${with_${version}}};\n")
    endforeach()

    # It is no target of CMake's, which would put its folder on the library's search path.
    set(file ${CMAKE_CURRENT_BINARY_DIR}/stand-in-${soname})
    file(CONFIGURE OUTPUT ${file}.c CONTENT "${source}")
    file(CONFIGURE OUTPUT ${file}.map CONTENT "${script}")
    add_custom_command(OUTPUT ${file} DEPENDS ${file}.c ${file}.map VERBATIM
        COMMAND ${CMAKE_C_COMPILER} -shared -fPIC -nostdlib -Wl,-soname,${soname},--version-script=${file}.map
            -o ${file} ${file}.c)
    target_sources(${target} PRIVATE ${file})
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${file})
    target_link_options(${target} PRIVATE LINKER:--push-state,--no-as-needed,${file},--pop-state)
endfunction()

function(gpupool_link_for_old_glibc target)
    gpupool_link_stand_in(${target} libdl.so.2 "2.2.5: dladdr dlclose dlerror dlopen dlvsym" "2.3.3: dladdr1")
    gpupool_link_stand_in(${target} libpthread.so.0
        "2.2.5: pthread_create pthread_join pthread_mutex_trylock pthread_once pthread_sigmask"
        "2.2.5: pthread_rwlock_rdlock pthread_rwlock_unlock pthread_rwlock_wrlock"
        "2.3.3: pthread_condattr_setclock"
        "2.12: pthread_setname_np")

    target_sources(${target} PRIVATE old_glibc.c)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS old_glibc.c)
    file(STRINGS old_glibc.c wrapped REGEX "^(RENAMED|WRAP)\\(")
    list(TRANSFORM wrapped REPLACE "^[A-Z]+\\(([a-z0-9_]+),.*" "LINKER:--wrap=\\1")
    target_link_options(${target} PRIVATE ${wrapped})
endfunction()
