# Copies every library that `programs` load, but for the C library's own, into lib/. They cover libgpupool-client too.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-" "^ld64" "^lib(c|dl|m|pthread|resolv|rt|gcc_s)\\.so")

set(folder ${CMAKE_INSTALL_PREFIX}/lib)
file(MAKE_DIRECTORY ${folder}/licenses)
foreach(library IN LISTS libraries)
    # A wheel holds no symbolic links, so the file goes in under the name by which it is loaded.
    get_filename_component(name ${library} NAME)
    file(REAL_PATH ${library} file)
    file(COPY_FILE ${file} ${folder}/${name})

    # Where the system can say which package it came from, its licence goes with it.
    get_filename_component(file_name ${file} NAME)
    execute_process(COMMAND dpkg-query --search */${file_name} OUTPUT_VARIABLE owner ERROR_QUIET)
    string(REGEX MATCH "^[^:]+" package "${owner}")
    if(package AND EXISTS /usr/share/doc/${package}/copyright)
        file(COPY_FILE /usr/share/doc/${package}/copyright ${folder}/licenses/${name}.txt)
    endif()
endforeach()
