# gpupool_add_proof(NAME COMMAND...) registers the short form of a proof, on the host and on the fake in both kinds.
function(gpupool_add_proof name)
    gpupool_add_test(${name}/host "${ARGN}" "proof;host" GPUPOOL_TEST_DEVICE=host)
    if(TARGET fakecuda)
        add_dependencies(${ARGV1} fakecuda)
        foreach(kind ipc vmm)
            gpupool_add_test(${name}/${kind} "${ARGN}" "proof;${kind}" GPUPOOL_TEST_DEVICE=${kind}
                LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
        endforeach()
    endif()
endfunction()
