# Distances that the assembler resolves, each in a section of its own. Each entry point returns 42.
	.set noreorder
	.macro function name
	.align 4
	.globl \name
	.type \name, @function
\name:
	.endm
	.macro returns name, value
	function \name
	lda $0, \value
	ret
	.size \name, .-\name
	.endm

	# From a function's own address to another function.
	.section .text.own, "ax"
	function from_own_address
	lda $27, answer_own - from_own_address($27)
	ret $31, ($27), 1
	.size from_own_address, .-from_own_address
	returns wrong_own, 1
	returns answer_own, 42

	# From a pointer in data to another function.
	.section .text.stored, "ax"
	returns base, 1
	returns answer_stored, 42
	.text
	function from_a_pointer
	ldgp $29, 0($27)
	ldah $1, pointer($29) !gprelhigh
	lda $1, pointer($1) !gprellow
	ldq $2, 8($1)
	ldq $1, 0($1)
	addq $1, $2, $27
	jmp ($27)
	.size from_a_pointer, .-from_a_pointer

	# A size, taken between two labels.
	.section .text.sized, "ax"
	function measured
	beq $16, 1f
measured_start:
	subq $16, 1, $16
	.align 4
1:	clr $0
	ret
measured_end:
	.size measured, .-measured
	.text
	function from_a_size
	ldgp $29, 0($27)
	ldah $1, bounds($29) !gprelhigh
	lda $1, bounds($1) !gprellow
	ldq $2, 0($1)
	ldq $0, 8($1)
	subq $0, $2, $0
	lda $0, 42 - (measured_end - measured_start)($0)
	ret
	.size from_a_size, .-from_a_size

	# A handler steps over each trap.
	.section .text.resumed, "ax"
	function resumes
	lda $0, 40
	bne $31, 1f
	call_pal 0x81
1:	addq $0, 1, $0
	call_pal 0x81
	.size resumes, .-resumes
	function resumed_into
	addq $0, 1, $0
	ret
	.size resumed_into, .-resumed_into

	.data
	.align 3
pointer: .quad base, answer_stored - base
bounds:	.quad measured_start, measured_end
	.section .note.GNU-stack, "", @progbits
