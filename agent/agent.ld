/* One segment that is read and executed, never written: all state is in the journal. */
PHDRS {
    image PT_LOAD FLAGS(5);
    tables PT_LOAD FLAGS(4);
    dynamic PT_DYNAMIC;
}

SECTIONS {
    .text : { *(.text .text.*) } :image
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) }
    .got : { *(.got .got.plt) }
    .eh_frame : { KEEP(*(.eh_frame)) LONG(0) }
    .data : { *(.data .data.* .bss .bss.*) }
    ASSERT(SIZEOF(.data) == 0, "the agent cannot have mutable statics")

    /* Read by hotfix, and not copied into the target. */
    . = ALIGN(4096);
    .dynamic : { *(.dynamic) } :tables :dynamic
    .dynsym : { *(.dynsym) } :tables
    .dynstr : { *(.dynstr) }
    .gnu.hash : { *(.gnu.hash) }
    .hash : { *(.hash) }
    .rela.dyn : { *(.rela.*) }
    .eh_frame_hdr : { *(.eh_frame_hdr) }
}
