;; The sieve of Eratosthenes. It traps unless it finds 9592 primes below 100000.
(module
  (import "bench" "start" (func $start))
  (import "bench" "end" (func $end))
  (memory (export "memory") 2)

  (func $count_primes (param $limit i32) (result i32)
    (local $n i32) (local $multiple i32) (local $count i32)
    (local.set $n (i32.const 2))
    (loop $candidates
      (if (i32.eqz (i32.load8_u (local.get $n)))
        (then
          (local.set $count (i32.add (local.get $count) (i32.const 1)))
          (local.set $multiple (local.get $n))
          (loop $multiples
            (i32.store8 (local.get $multiple) (i32.const 1))
            (local.set $multiple (i32.add (local.get $multiple) (local.get $n)))
            (br_if $multiples (i32.lt_u (local.get $multiple) (local.get $limit))))))
      (local.set $n (i32.add (local.get $n) (i32.const 1)))
      (br_if $candidates (i32.lt_u (local.get $n) (local.get $limit))))
    (local.get $count))

  (func (export "_start") (local $count i32)
    ;; Touch the memory first, so that no page fault is timed.
    (memory.fill (i32.const 0) (i32.const 0) (i32.const 100000))
    (call $start)
    (local.set $count (call $count_primes (i32.const 100000)))
    (call $end)
    (if (i32.ne (local.get $count) (i32.const 9592)) (then unreachable))))
