# Alpha code that only looks safe to re-pad. Each entry point returns 42.
	.set noreorder
	.text
	.macro function name
	.align 4
	.globl \name
	.type \name, @function
\name:
	.endm

	# A word of zeros, which is not fill.
	function named_zeros
	ldgp $29, 0($27)
	ldah $0, zeros($29) !gprelhigh
	ldl $0, zeros($0) !gprellow
	addq $0, 42, $0
	ret
	.size named_zeros, .-named_zeros
zeros:	.long 0

	# A call whose purpose is the address that it leaves.
	function reads_pc
	mov $26, $3
	bsr $1, 1f
1:	lda $1, 2f-1b($1)
	bne $31, 2f
	jsr $26, ($1)
	.align 5
2:	lda $0, 42
	mov $3, $26
	ret
	.size reads_pc, .-reads_pc

	# A symbol between a call and the gp load that counts from its return address.
	.align 4
	.globl returns_across, return_point, callee
returns_across:
	mov $26, $1
	bsr $26, callee
return_point:
	ldgp $29, 0($26)
	ldah $0, answer($29) !gprelhigh
	ldq $0, answer($0) !gprellow
	mov $1, $26
	ret
callee:	ret

	.data
	.align 3
answer:	.quad 42
	.section .note.GNU-stack, "", @progbits
