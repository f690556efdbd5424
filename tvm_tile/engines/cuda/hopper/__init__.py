"""The pipeline of wgmma: producer warps load operands while consumer warpgroups multiply them."""
