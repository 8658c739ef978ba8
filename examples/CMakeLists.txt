add_library(example-support STATIC support/example.c support/device.c kernels/kernels.c)
target_link_libraries(example-support PUBLIC gpupool-client ${CMAKE_DL_LIBS})

if(GPUPOOL_HAVE_CUDA)
    find_program(NVCC nvcc HINTS ${GPUPOOL_CUDA_INCLUDE_DIR}/../bin)
endif()
if(GPUPOOL_HAVE_CUDA AND NVCC)
    set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
    set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.cu)
    add_custom_command(OUTPUT ${fatbin}
        COMMAND ${NVCC} -fatbin -arch=all-major -allow-unsupported-compiler -o ${fatbin} ${kernels}
        DEPENDS ${kernels} kernels/word.h)
    set_source_files_properties(kernels/kernels.c PROPERTIES
        OBJECT_DEPENDS ${fatbin} COMPILE_DEFINITIONS KERNELS_FATBIN="${fatbin}")
endif()

foreach(name ticket bundle records wordcount camera turns)
    add_executable(example-${name} ${name}.c)
    target_link_libraries(example-${name} PRIVATE example-support)
endforeach()

# Each script of tests/ takes a device, and runs the programs on its PATH.
function(example_test name variant device)
    add_test(NAME example/${name}/${variant} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tests/${name} ${device})
    set_tests_properties(example/${name}/${variant} PROPERTIES LABELS example ENVIRONMENT_MODIFICATION
        "PATH=path_list_prepend:${CMAKE_RUNTIME_OUTPUT_DIRECTORY};${ARGN}")
endfunction()

foreach(name basics wordcount camera turns)
    example_test(${name} host host)
endforeach()

if(TARGET fakecuda)
    set(fake_bin ${CMAKE_CURRENT_BINARY_DIR}/fake)
    set(on_fake PATH=path_list_prepend:${fake_bin} LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:fakecuda>)
    example_test(basics fake cuda:0 ${on_fake})
    if(NVCC)
        foreach(name wordcount camera turns)
            add_executable(example-${name}-fake ${name}.c tests/fake_kernels.c)
            target_link_libraries(example-${name}-fake PRIVATE example-support fakecuda)
            set_target_properties(example-${name}-fake PROPERTIES
                OUTPUT_NAME example-${name} RUNTIME_OUTPUT_DIRECTORY ${fake_bin})
            example_test(${name} fake cuda:0 ${on_fake})
        endforeach()
    endif()
endif()
