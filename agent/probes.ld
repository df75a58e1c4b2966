/* One segment that is read and executed. It starts with the way in and ends with the links; the board follows. */
PHDRS {
    image PT_LOAD FLAGS(5);
    tables PT_LOAD FLAGS(4);
    dynamic PT_DYNAMIC;
}

SECTIONS {
    .enter : { KEEP(*(.enter)) } :image
    .text : { *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) }
    .got : { *(.got .got.plt) }
    .eh_frame : { KEEP(*(.eh_frame)) LONG(0) }
    .data : { *(.data .data.* .bss .bss.*) }
    ASSERT(SIZEOF(.data) == 0, "all state belongs on the board")
    .links ALIGN(4096) : { KEEP(*(.links)) }

    /* Not copied into the target. */
    .dynamic : { *(.dynamic) } :tables :dynamic
    .dynsym : { *(.dynsym) } :tables
    .dynstr : { *(.dynstr) }
    .gnu.hash : { *(.gnu.hash) }
    .hash : { *(.hash) }
    .rela.dyn : { *(.rela.*) }
    ASSERT(SIZEOF(.rela.dyn) == 0, "nothing relocates the probes' code")
    .eh_frame_hdr : { *(.eh_frame_hdr) }
}
