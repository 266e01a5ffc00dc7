;; What every maintained Wasmtime compiles by default, and a rewrite must find by itself: tables, constants,
;; direct, indirect and tail calls, and traps with frames above them.
(module
  (type $step (func (param i32 i32) (result i32)))
  (memory 1)
  (table funcref (elem $count_down $by_table))

  (func $classify (param $n i32) (result i32)
    (block $f (block $e (block $d (block $c (block $b (block $a
      (br_table $a $b $c $d $e $a $c $b $e $d $a $b $d $c $e $b $a $d $f (local.get $n)))
      (return (i32.const 3)))
      (return (i32.mul (local.get $n) (i32.const 5))))
      (return (i32.trunc_f64_s (f64.mul (f64.convert_i32_s (local.get $n)) (f64.const 2.75)))))
      (return (i32x4.extract_lane 1 (i32x4.mul (i32x4.splat (local.get $n)) (v128.const i32x4 3 5 7 9)))))
      (return (i8x16.extract_lane_u 0 (i8x16.shl (i8x16.splat (local.get $n)) (local.get $n)))))
    (block $z (block $y (br_table $y $z $y (i32.and (local.get $n) (i32.const 3))))
      (return (i32.const 11)))
    (i32.const 13))

  (func $count_down (type $step)
    (if (i32.eqz (local.get 0)) (then (return (local.get 1))))
    (if (i32.and (local.get 0) (i32.const 3))
      (then (return_call $count_down
        (i32.sub (local.get 0) (i32.const 1))
        (i32.add (local.get 1) (call $classify (local.get 0))))))
    (return_call $by_table (local.get 0) (local.get 1)))

  (func $by_table (type $step)
    (return_call_indirect (type $step)
      (i32.sub (local.get 0) (i32.const 1)) (i32.rotl (local.get 1) (i32.const 1)) (i32.const 0)))

  (func (export "sum") (param $n i32) (result i32)
    (call_indirect (type $step) (local.get $n) (i32.const 0) (i32.const 0)))

  (func $walk (param $at i32) (result i32) (local $sum i32)
    (loop $again
      (local.set $sum (i32.add (local.get $sum) (i32.load (local.get $at))))
      (local.set $sum (i32.add (local.get $sum) (call $classify (i32.and (local.get $at) (i32.const 31)))))
      (br_if $again (local.tee $at (i32.add (local.get $at) (i32.const 1001)))))
    (local.get $sum))

  (func (export "trap") (param $n i32) (result i32)
    (if (result i32) (local.get $n)
      (then (i32.add (call $walk (local.get $n)) (i32.const 1)))
      (else (i32.div_u (i32.const 1) (local.get $n)))))

  (func $deep (export "deep") (param $n i32) (result i32)
    (i32.add (call $deep (local.get $n)) (i32.const 1))))
