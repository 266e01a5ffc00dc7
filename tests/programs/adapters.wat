;; A component that does its work as it is instantiated, and traps if the answer is wrong. One core module
;; calls another through the canonical ABI, and a third defines no function.
(component
  (component $maths
    (core module $m
      (func (export "triangle") (param $n i32) (result i32) (local $sum i32)
        (loop $again
          (local.set $sum (i32.add (local.get $sum) (local.get $n)))
          (br_if $again (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
        (local.get $sum)))
    (core instance $i (instantiate $m))
    (func (export "triangle") (param "n" u32) (result u32) (canon lift (core func $i "triangle"))))
  (component $user
    (import "triangle" (func $triangle (param "n" u32) (result u32)))
    (type $cell (resource (rep i32)))
    (core func $new (canon resource.new $cell))
    (core func $drop (canon resource.drop $cell))
    (core func $lowered (canon lower (func $triangle)))
    (core module $passes_on
      (import "" "f" (func $f (param i32) (result i32)))
      (export "f" (func $f)))
    (core module $main
      (import "maths" "f" (func $triangle (param i32) (result i32)))
      (import "cells" "new" (func $new (param i32) (result i32)))
      (import "cells" "drop" (func $drop (param i32)))
      (func $check
        (call $drop (call $new (i32.const 1)))
        (if (i32.ne (call $triangle (i32.const 1000)) (i32.const 500500)) (then unreachable)))
      (start $check))
    (core instance $passed (instantiate $passes_on (with "" (instance (export "f" (func $lowered))))))
    (core instance (instantiate $main
      (with "maths" (instance $passed))
      (with "cells" (instance (export "new" (func $new)) (export "drop" (func $drop)))))))
  (instance $maths (instantiate $maths))
  (instance (instantiate $user (with "triangle" (func $maths "triangle")))))
