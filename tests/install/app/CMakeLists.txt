# Another project, which finds the installed library.
cmake_minimum_required(VERSION 3.22)
project(app LANGUAGES C CXX)

# A project that asks for the first release gets any later one.
find_package(gpupool 0.1 REQUIRED)
file(WRITE ${PROJECT_BINARY_DIR}/version ${gpupool_VERSION})

configure_file(app.c app.cpp COPYONLY)
foreach(library client client-static)
    foreach(source app.c app.cpp)
        add_executable(${source}-${library} ${source})
        target_link_libraries(${source}-${library} PRIVATE gpupool::${library})
    endforeach()
endforeach()
