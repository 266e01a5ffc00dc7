;; A reactor. `serve(n)` echoes its input to standard error, and traps if n is 0. It returns
;; 1000 from its set-up, plus n, the bytes read and the number of environment variables.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "environ_sizes_get" (func $sizes (param i32 i32) (result i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\40\00\00\00\20\00\00\00")
  (global $base (mut i32) (i32.const 0))
  (func (export "_initialize") (global.set $base (i32.const 1000)))
  (func (export "serve") (param $n i32) (result i32)
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 4)))
    (drop (call $write (i32.const 2) (i32.const 0) (i32.const 1) (i32.const 8)))
    (drop (call $sizes (i32.const 12) (i32.const 16)))
    (if (i32.eqz (local.get $n)) (then unreachable))
    (i32.add
      (i32.add (global.get $base) (local.get $n))
      (i32.add (i32.load (i32.const 4)) (i32.load (i32.const 12))))))
