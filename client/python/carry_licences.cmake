# Puts in lib/licenses/ the licence of each library that `programs` load, since wheel_backend.py carries those libraries.
# They cover libgpupool-client's too. Only dpkg is asked where a library came from.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-" "^ld64" "^lib(c|dl|m|pthread|resolv|rt|gcc_s)\\.so" "san\\.so")

set(folder ${CMAKE_INSTALL_PREFIX}/lib/licenses)
file(MAKE_DIRECTORY ${folder})
foreach(library IN LISTS libraries)
    file(REAL_PATH ${library} file)
    get_filename_component(name ${file} NAME)
    execute_process(COMMAND dpkg-query --search */${name} OUTPUT_VARIABLE owner ERROR_QUIET)
    string(REGEX MATCH "^([^:]+)(:[a-z0-9]+)?" owner "${owner}")
    set(copyright /usr/share/doc/${CMAKE_MATCH_1}/copyright)
    if(NOT EXISTS ${copyright})
        message(WARNING "gpupool: found no licence for ${file}. Add it before you give the wheel to others.")
        continue()
    endif()

    # The LGPL asks for a way to the source, and for its own text, to which a copyright file only refers.
    execute_process(COMMAND dpkg-query --show "--showformat=\${source:Package}=\${source:Version}" ${owner}
        OUTPUT_VARIABLE source)
    file(READ ${copyright} terms)
    get_filename_component(stem ${name} NAME_WE)
    file(WRITE ${folder}/${stem}.txt
        "This is about ${name}. On the system that built the wheel, `apt-get source ${source}` fetches its source.\n"
        "The texts that it cites from /usr/share/common-licenses are in common/.\n\n" "${terms}")
    string(REGEX MATCHALL "/usr/share/common-licenses/[-.A-Za-z0-9]*[A-Za-z0-9]" texts "${terms}")
    foreach(text IN LISTS texts)
        if(EXISTS ${text})
            get_filename_component(text_name ${text} NAME)
            configure_file(${text} ${folder}/common/${text_name} COPYONLY)
        endif()
    endforeach()
endforeach()
