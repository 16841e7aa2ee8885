//! What only the real provider can get wrong.

mod on_verbs {
    use crate::sys::os::memory::Mapping;
    use crate::sys::verbs::provider::{PairShape, Shape, Source};
    use crate::sys::verbs::work::{Access, Completion, ReceiveRequest};
    use crate::sys::verbs::{devices, open};

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_forked_child_neither_stops_nor_destroys_the_parents_queues_on_rc() {
        let nics = devices().unwrap();
        let name = &nics.iter().find(|nic| nic.unsupported.is_none()).unwrap().name;
        let (device, memory) = (open(name).unwrap(), Mapping::anonymous(4096).unwrap());
        let source = Source::Host { address: memory.span().ptr as u64, len: 4096 };
        // SAFETY: The memory outlives the key.
        let key = unsafe { device.clone().register(source, Access::LOCAL_WRITE) }.unwrap();
        let access = Access::empty();
        let pair = PairShape { send_depth: 4, receive_depth: 4, inline_bytes: 0, access };
        let shape = Shape { cookie: 1, port: 1, partition_index: 0, pairs: vec![pair; 2] };
        let mut queues = device.queues(&shape).unwrap();
        // SAFETY: The request stands alone and names no memory.
        unsafe { queues.post_receive(0, &mut { ReceiveRequest::EMPTY }) }.unwrap();

        // SAFETY: The child only frees memory, which the C library keeps usable across a fork.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let has_stopped = queues.stopper().stop(0).is_ok();
                drop((queues, key));
                libc::_exit(has_stopped.into());
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        let mut completions = [Completion::default()];
        assert_eq!(queues.poll(&mut completions), Some(0));
        queues.stopper().stop(0).unwrap();
        while queues.poll(&mut completions) == Some(0) {
            std::thread::yield_now();
        }
        assert_eq!(completions[0].status, Completion::FLUSHED);
    }
}
