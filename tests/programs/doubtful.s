# Alpha functions that must move whole, between ones that may be re-padded.
	.set noreorder
	.text
	.macro function name
	.align 5
	.globl \name
	.type \name, @function
\name:
	.endm

	function plain
	br 1f
	.align 5
1:	lda $0, 1
	ret
	.size plain, .-plain

	function computed
	br $1, 1f
1:	lda $1, 28($1)
	jmp ($1)
	.align 5
	br plain
	.size computed, .-computed

	function falls
	addq $16, 40, $16
	.size falls, .-falls

	function fallen_into
	addq $16, 2, $0
	ret
	.size fallen_into, .-fallen_into
	.section .note.GNU-stack, "", @progbits
