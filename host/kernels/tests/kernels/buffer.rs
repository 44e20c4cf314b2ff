use bucketline_kernels::Buffer;

#[test]
fn kept_memory_is_given_to_one_buffer_at_a_time_and_never_as_zeros() {
    for len in [0, 100, 70_000, 5 << 20] {
        for _ in 0..3 {
            let mut buffers = [1, 2, 3].map(|mark| (mark, Buffer::scratch(len + usize::from(mark))));
            buffers.iter_mut().for_each(|(mark, buffer)| buffer.fill(*mark));
            assert!(buffers.iter().all(|(mark, buffer)| **buffer == vec![*mark; len + usize::from(*mark)]));
            drop(buffers);
            assert!(*Buffer::zeroed(len) == vec![0; len]);
        }
    }
}
