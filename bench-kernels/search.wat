;; Naive substring search, whose inner loop mostly ends at its first byte. It looks for six
;; pieces of its own text, and traps unless it finds 4096 matches.
(module
  (import "bench" "start" (func $start))
  (import "bench" "end" (func $end))
  (memory (export "memory") 1)

  (func $make_text (local $at i32)
    (loop $bytes
      (i32.store8 (local.get $at)
        (i32.and (i32.shr_u (i32.mul (local.get $at) (local.get $at)) (i32.const 5)) (i32.const 7)))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br_if $bytes (i32.lt_u (local.get $at) (i32.const 32776)))))

  (func $count_matches (param $pattern i32) (param $len i32) (result i32)
    (local $at i32) (local $matched i32) (local $count i32)
    (loop $places
      (local.set $matched (i32.const 0))
      (block $mismatch
        (loop $bytes
          (br_if $mismatch
            (i32.ne (i32.load8_u (i32.add (local.get $at) (local.get $matched)))
                    (i32.load8_u (i32.add (local.get $pattern) (local.get $matched)))))
          (local.set $matched (i32.add (local.get $matched) (i32.const 1)))
          (br_if $bytes (i32.lt_u (local.get $matched) (local.get $len))))
        (local.set $count (i32.add (local.get $count) (i32.const 1))))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br_if $places (i32.lt_u (local.get $at) (i32.const 32768))))
    (local.get $count))

  (func (export "_start") (local $pattern i32) (local $count i32)
    (call $make_text)
    (call $start)
    (loop $patterns
      (local.set $count
        (i32.add (local.get $count) (call $count_matches (local.get $pattern) (i32.const 4))))
      (local.set $pattern (i32.add (local.get $pattern) (i32.const 20)))
      (br_if $patterns (i32.lt_u (local.get $pattern) (i32.const 120))))
    (call $end)
    (if (i32.ne (local.get $count) (i32.const 4096)) (then unreachable))))
