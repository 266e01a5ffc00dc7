;; From release 51, `ref.func` takes the addresses of a function and of its trampoline in the code itself.
(module
  (type $unary (func (param i32) (result i32)))
  (table $chosen 3 funcref)
  (elem declare func $increment $square $apply)

  (func $increment (type $unary)
    (if (result i32) (local.get 0)
      (then (i32.add (local.get 0) (i32.const 1)))
      (else (i32.const -1))))

  (func $apply (export "apply") (type $unary)
    (table.set $chosen (i32.const 0) (ref.func $increment))
    (table.set $chosen (i32.const 1) (ref.func $square))
    (table.set $chosen (i32.const 2) (ref.func $apply))
    (call_indirect $chosen (type $unary)
      (call_indirect $chosen (type $unary) (local.get 0) (i32.const 0))
      (i32.const 1)))

  (func $square (type $unary) (i32.mul (local.get 0) (local.get 0))))
