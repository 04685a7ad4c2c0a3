package ibverbs

var findMLX5 = directVerbs("WEFT_LIBMLX5", "libmlx5.so.1")

// RegisterDataDirect is RegisterDMABuf through an mlx5 card's Data Direct interface, a PCIe function of its own
// that lies beside the GPU. The dma-buf must have been exported for PCIe.
func (d *Device) RegisterDataDirect(fd, offset, size int, base uint64, access Access) (MR, error) {
	const name = "mlx5dv_reg_dmabuf_mr"
	const dataDirect = 1 // MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT
	register, err := findMLX5(name)
	if err != nil {
		return MR{}, err
	}
	return registered(createBy(register, name,
		d.pd, uintptr(offset), uintptr(size), uintptr(base), uintptr(fd), uintptr(access), dataDirect))
}
