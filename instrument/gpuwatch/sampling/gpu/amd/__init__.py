"""AMD's cards, read from the files of the kernel's amdgpu driver. It needs no library."""
