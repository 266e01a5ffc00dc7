;; A WASI 0.2 command made of two core modules, with one more export to invoke.
(component
  (core module $maths
    (func $triangle (export "triangle") (param $n i32) (result i32) (local $sum i32)
      (loop $again
        (local.set $sum (i32.add (local.get $sum) (local.get $n)))
        (br_if $again (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
      (local.get $sum)))
  (core module $main
    (import "maths" "triangle" (func $triangle (param i32) (result i32)))
    (func (export "run") (result i32)
      (i32.ne (call $triangle (i32.const 1000)) (i32.const 500500))))
  (core instance $maths (instantiate $maths))
  (core instance $main (instantiate $main (with "maths" (instance $maths))))
  (func $run (result (result)) (canon lift (core func $main "run")))
  (func (export "triangle") (param "n" u32) (result u32) (canon lift (core func $maths "triangle")))
  (instance $command (export "run" (func $run)))
  (export "wasi:cli/run@0.2.0" (instance $command)))
