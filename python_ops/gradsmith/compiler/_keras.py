from gradsmith._compiler.frontends.saving import KernelCall as KernelCall
