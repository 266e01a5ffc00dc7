;; Features that read code offsets at run time: traps, exceptions and stack maps.
(module
  (import "host" "collect" (func $collect))
  (type $cell (struct (field i32)))
  (tag $oops (param i32))

  (func $divide (param $n i32) (result i32) (local $sum i32)
    (loop $again
      (local.set $n (i32.sub (local.get $n) (i32.const 1)))
      (local.set $sum (i32.add (local.get $sum) (i32.div_u (i32.const 100) (local.get $n))))
      (br_if $again (i32.ne (local.get $sum) (i32.const -1))))
    (local.get $sum))

  (func $trap (export "trap") (param $n i32) (result i32)
    (if (result i32) (local.get $n)
      (then (call $divide (local.get $n)))
      (else (i32.const 0))))

  (func $throw_if_odd (param $n i32) (result i32)
    (if (i32.and (local.get $n) (i32.const 1)) (then (throw $oops (local.get $n))))
    (i32.const 1000))

  (func (export "exceptions") (param $n i32) (result i32) (local $sum i32)
    (loop $again
      (local.set $sum (i32.add
        (block $caught (result i32)
          (try_table (result i32) (catch $oops $caught) (call $throw_if_odd (local.get $n))))
        (local.get $sum)))
      (br_if $again (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
    (local.get $sum))

  ;; Each call is the last instruction of its block, so a pad follows its return address.
  (func (export "gc") (param $n i32) (result i32) (local $kept (ref null $cell)) (local $sum i32)
    (local.set $kept (struct.new $cell (i32.const 7)))
    (loop $again
      (if (i32.and (local.get $n) (i32.const 1)) (then (call $collect)))
      (drop (struct.new $cell (i32.const -1)))
      (block $caught (try_table (catch_all $caught) (call $collect)))
      (drop (struct.new $cell (i32.const -1)))
      (local.set $sum (i32.add (local.get $sum) (struct.get $cell 0 (local.get $kept))))
      (br_if $again (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
    (local.get $sum)))
