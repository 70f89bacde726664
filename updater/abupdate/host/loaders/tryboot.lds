/* One section, after the page of the PE header. The code needs no relocation, and has no variables. */
ENTRY(efi_main)
SECTIONS
{
    . = 0x1000;
    .text : { *(.text*) *(.rodata*) }
    .data : { *(.data*) *(.bss*) *(.got) }
    /DISCARD/ : { *(.eh_frame*) *(.note*) *(.comment) }
}
ASSERT(SIZEOF(.data) == 0, "tryboot.c must have no data that is written or relocated")
