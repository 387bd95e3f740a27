"""Every private name, memory layout and global switch of torch that framejit relies on."""
