//! Selection and placement on modelled machines, and pinning on the real one.

use std::collections::HashSet;
use std::fs;

use super::model::Model;
use super::*;
use crate::config::{Builder, Drive, Idle, Nic, Transport};
use crate::error::{Error, ErrorKind, Result};

impl Model {
    fn try_select(&self, selector: &str) -> Result<String> {
        let ports = self.topology().select(&nic(selector))?;
        Ok(ports.iter().map(|port| port.name.replace("mlx5_", "")).collect::<Vec<_>>().join(","))
    }

    fn select(&self, selector: &str) -> String {
        self.try_select(selector).unwrap()
    }
}

fn nic(selector: &str) -> Nic {
    Nic::select(selector).unwrap()
}

fn with(nics: impl IntoIterator<Item = Nic>) -> Builder {
    nics.into_iter().fold(Builder::default(), Builder::nic)
}

fn cores_of(layout: &Layout) -> Vec<usize> {
    layout.pollers.iter().map(|poller| poller.core.unwrap()).collect()
}

#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(part), "{error:?}");
}

#[test]
fn distances_follow_the_pci_tree() {
    use Distance::*;
    let mut model = Model::server();
    model.nic("pci0000:00/0000:00:02.0/0000:50:00.0/mlx5_core.sf.2", -1);
    model.write("sys/devices/pci0000:00/0000:00:02.0/0000:50:00.0/numa_node", "0");
    model.nics.push(NicInfo::example("rxe0"));
    let topology = model.topology();
    let distance = |at: usize| topology.distance(&topology.gpus[0], &topology.nics[at]);
    let expected = [SameSwitch, SeveralBridges, SameNode, AcrossNodes, Unknown];
    assert_eq!([1, 2, 8, 4, 9].map(distance), expected);
    assert!(expected.is_sorted());
    let json = serde_json::to_value(&topology).unwrap();
    assert_eq!(json["nics"][8]["pci_address"], "0000:50:00.0");
    assert_eq!(json["gpus"][7]["numa_node"], 1);
    let table = topology.to_string();
    assert!(table.contains("gpu:2  0     bridges  bridges  switch   switch   across"), "{table}");
    assert_eq!(model.select("rxe0"), "rxe0");
}

#[test]
fn each_gpu_of_a_server_gets_its_own_nic() {
    let mut model = Model::server();
    for index in 0..8 {
        assert_eq!(model.select(&format!("gpu:{index}")), index.to_string());
    }
    assert_eq!(model.select("cpu:1"), "4,5,6,7");
    assert_eq!(model.select("cuda:7,MLX5_2,nic:mlx5_7:1,shm"), "7,2");
    model.show_gpus(&[5]);
    assert_eq!(model.select("gpu:0"), "5");
}

#[test]
fn a_slow_link_or_a_dead_port_loses() {
    let mut model = Model::server();
    model.write("sys/class/infiniband/mlx5_0/device/current_link_width", "4");
    model.nics[3].ports[0].rate_gbps = 100.0;
    model.nics[4].ports[0].state = PortState::Down;
    model.nics[5].unsupported = Some("it is an iWARP device".into());
    let picks = [0, 1, 2, 3].map(|index| model.select(&format!("gpu:{index}")));
    assert_eq!(picks, ["1", "1", "2", "2"]);
    assert!(["6", "7"].contains(&model.select("gpu:4").as_str()));
    assert_eq!(model.select("auto"), "0,1,2,3,6,7");
    fails(model.try_select("mlx5_4"), ErrorKind::NoDevice, "mlx5_4:1 is down");
    fails(model.try_select("mlx5_5"), ErrorKind::Unsupported, "iWARP");
}

#[test]
fn gpus_of_a_flat_machine_share_the_nics_out() {
    let picks = |model: Model| [0, 1].map(|index| model.select(&format!("gpu:{index}")));
    assert_eq!(picks(Model::cloud(2, 4)), ["0,1", "2,3"]);
    assert_eq!(picks(Model::cloud(2, 1)), ["0", "0"]);
    let mut model = Model::cloud(0, 12);
    model.nics[0].ports[0].rate_gbps = 25.0;
    model.nics[11].ports[0].rate_gbps = 401.0;
    assert_eq!(model.select("cpu:0"), "1,2,3,4,5,6,7,11");
    let cores = cores_of(&model.layout(Builder::default()).unwrap());
    assert_eq!(cores, [3, 2, 1, 0, 4, 5, 6, 7]);
}

#[test]
fn auto_keeps_the_compute_nics_of_a_dgx_without_asking_cuda() {
    let mut model = Model::dgx_h100();
    let compute = ["0", "3", "4", "5", "6", "9", "10", "11"];
    assert_eq!(Vec::from_iter((0..8).map(|gpu| model.select(&format!("gpu:{gpu}")))), compute);
    model.show_gpus(&[]);
    assert_eq!(model.select("auto"), compute.join(","));
    model.nics[3].ports[0].state = PortState::Down;
    assert_eq!(model.select("auto"), "0,4,5,6,9,10,11");
}

#[test]
fn gpus_with_no_switch_take_the_nic_of_their_socket_if_it_has_one() {
    let picks = |model: Model| [0, 1, 2, 3].map(|index| model.select(&format!("gpu:{index}")));
    assert_eq!(picks(Model::two_sockets(2)), ["0", "0", "1", "1"]);
    assert_eq!(picks(Model::two_sockets(1)), ["0"; 4]);
}

#[test]
fn each_gpu_of_a_p5_has_four_nics_and_auto_has_all() {
    let list = |nics: std::ops::Range<u8>| Vec::from_iter(nics.map(|n| n.to_string())).join(",");
    for model in [Model::p5(), Model::cloud(8, 32)] {
        assert_eq!(model.select("auto"), list(0..32));
        assert_eq!(model.select("gpu:5"), list(20..24));
    }
    let model = Model::p5();
    assert_eq!(model.select("cpu:1"), list(16..32));
    assert_eq!(cores_of(&model.layout(with([nic("gpu:5").cores(8..12)])).unwrap()), [8, 9, 10, 11]);
}

#[test]
fn eight_ranks_start_eight_pollers_which_move_to_their_nics_nodes() {
    let model = Model::dgx_h100();
    let mut ranks = Vec::from_iter((0..8).map(|_| model.layout(Builder::default()).unwrap()));
    let mut cores = HashSet::new();
    for (nic, rank) in ranks.iter_mut().enumerate() {
        assert_eq!(rank.pollers.iter().filter(|poller| !poller.is_on_demand).count(), 1);
        let core = rank.place_near(0, nic).core.unwrap();
        assert!(core % 16 / 8 == nic / 4 && cores.insert(core), "{core} for NIC {nic}");
    }
    let table = ranks[0].placement(&[Transport::Verbs]).to_string();
    assert!(
        table.contains("each peer's first link\nspinlane-poll1  on demand  sleep  mlx5_0:1"),
        "{table}"
    );
    let named = model.layout(with([nic("auto").cores(0..8)])).unwrap();
    assert_eq!(cores_of(&named), Vec::from_iter(0..8));
}

#[test]
fn a_gpu_is_within_reach_of_eight_nics_at_most() {
    let model = Model::p5();
    let layout = model.layout(Builder::default()).unwrap();
    let site = layout.sites.at_address(&model.gpus[5].pci_address);
    let costs = Vec::from_iter(layout.nics.iter().map(|nic| nic.costs.of(site)));
    assert_eq!(costs[16..24], [4, 4, 4, 4, 0, 0, 0, 0]);
    assert_eq!(costs.iter().filter(|&&cost| cost == Costs::OUT_OF_REACH).count(), 24);
}

#[test]
fn a_filter_binds_what_is_picked_and_not_what_is_named() {
    let model = Model::dgx_h100();
    let layout = |filter, selector| {
        model.layout(with([nic(selector)]).set("verbs.filter", filter).unwrap()).unwrap()
    };
    let names = |layout: Layout| Vec::from_iter(layout.nics.into_iter().map(|nic| nic.name));
    assert_eq!(names(layout("=mlx5_1,mlx5_7", "auto")), ["mlx5_1", "mlx5_7"]);
    assert_eq!(names(layout("=mlx5_3,mlx5_9", "gpu:7")), ["mlx5_9"]);
    assert_eq!(names(layout("^mlx5", "mlx5_4")), ["mlx5_4"]);
    assert!(layout("^mlx5", "auto").no_nic.unwrap().contains("verbs.filter is ^mlx5"));
}

#[test]
fn a_container_uses_what_it_was_given() {
    let mut model = Model::server();
    model.show_gpus(&[4]);
    model.nics = model.nics[3..6].to_vec();
    model.allow("6-9,24");
    assert_eq!(model.select("gpu:0"), "4,5");
    let layout = model.layout(Builder::default().set("verbs.nearest", "false").unwrap()).unwrap();
    assert_eq!(cores_of(&layout), [7, 9, 8]);
    fails(model.layout(with([nic("auto").core(2)])), ErrorKind::CoreNotAllowed, "cores 6-9,24");
    fails(model.try_select("mlx5_0"), ErrorKind::NoDevice, "there are mlx5_3, mlx5_4, mlx5_5");
    fails(model.try_select("mlx_4"), ErrorKind::NoDevice, "nearest is `mlx5_4`");
    fails(model.try_select("mlx5_4:2"), ErrorKind::NoDevice, "last port is 1");
    fails(model.try_select("gpu:1"), ErrorKind::NoDevice, "CUDA_VISIBLE_DEVICES");
    fails(model.try_select("cpu:2"), ErrorKind::NoDevice, "nodes are 0, 1");
}

#[test]
fn ranks_get_distinct_physical_cores_on_their_nics_node() {
    let model = Model::server();
    for separate_networks in [false, true] {
        let start = |rank: usize| {
            let (network, turn) = if separate_networks { (rank, rank) } else { (99, 0) };
            let builder = with([nic(&format!("gpu:{rank}"))]);
            model.layout_in(&network.to_string(), turn, builder).unwrap()
        };
        let ranks: Vec<_> = (0..8).map(start).collect();
        let cores: Vec<_> = ranks.iter().flat_map(cores_of).collect();
        assert_eq!(cores.iter().map(|core| core % 16).collect::<HashSet<_>>().len(), 8);
        assert_eq!(
            Vec::from_iter(cores.iter().map(|core| core % 16 / 8)),
            [0, 0, 0, 0, 1, 1, 1, 1]
        );
        assert!(ranks.iter().all(|layout| layout.pollers[0].idle == Idle::Sleep));
    }
}

#[test]
fn engines_keep_off_each_others_cores_while_there_are_any() {
    let model = Model::new(1, 1);
    let named = model.layout(with([nic("auto").core(0)])).unwrap();
    let later: Vec<_> = (0..3).map(|_| model.layout(Builder::default()).unwrap()).collect();
    assert_eq!(cores_of(&named), [0]);
    assert_eq!(later.iter().flat_map(cores_of).collect::<Vec<_>>(), [1, 0, 1]);
    let crowd: Vec<_> = (0..20).map(|_| model.layout(Builder::default()).unwrap()).collect();
    assert!(crowd.iter().flat_map(cores_of).all(|core| core < 2));

    let model = Model::new(1, 2);
    let _named = model.layout(with([nic("auto").core(3)])).unwrap();
    assert_eq!(cores_of(&model.layout(Builder::default()).unwrap()), [0]);
}

#[test]
fn entries_say_who_polls_where() {
    let model = Model::server();
    let builder = with([
        nic("cpu:0").cores([2, 3]),
        nic("mlx5_3").core(5).idle(Idle::Yield).group("B"),
        nic("tcp"),
    ]);
    let layout = model.layout(builder.clone().set("core", "9").unwrap()).unwrap();
    let placement = layout.placement(&[Transport::Shm, Transport::Verbs, Transport::Tcp]);
    let expected = "poller          core  idle   serves\n\
                    spinlane-poll0  2     spin   mlx5_0:1, mlx5_2:1, shm\n\
                    spinlane-poll1  3     spin   mlx5_1:1\n\
                    spinlane-poll2  5     yield  mlx5_3:1\n\
                    spinlane-poll3  9     spin   tcp\n";
    assert_eq!(placement.to_string(), expected);
    assert_eq!(
        Vec::from_iter(layout.nics.iter().map(|nic| nic.named)),
        [false, false, false, true]
    );
    assert_eq!(layout.nics[3].group.as_deref(), Some("b"));

    let inline = model.layout(builder.drive(Drive::Inline)).unwrap();
    assert_eq!(
        (inline.pollers.len(), inline.pollers[0].core, &*inline.tcp_pollers),
        (1, None, &[0][..])
    );
    assert!(inline.nics.len() == 4 && inline.nics.iter().all(|nic| nic.poller == 0));

    assert_eq!(model.layout(with([nic("shm").core(1)])).unwrap().nics.len(), 8);
    let twice = with([nic("mlx5_0").core(1), nic("mlx5_0").core(2)]);
    fails(model.layout(twice), ErrorKind::Config, "two entries");
    let torn = with([nic("mlx5_0").core(1).idle(Idle::Spin), nic("shm").core(1).idle(Idle::Sleep)]);
    fails(model.layout(torn), ErrorKind::Config, "share a core");
}

#[test]
fn shm_and_tcp_take_the_cores_that_their_entry_has_to_spare() {
    let model = Model::server();
    let cores = |builder: Builder| {
        let layout = model.layout(builder.set("verbs.nearest", "false").unwrap()).unwrap();
        let of =
            |pollers: &[usize]| Vec::from_iter(pollers.iter().map(|&it| layout.pollers[it].core));
        [of(&layout.shm_pollers), of(&layout.tcp_pollers)]
            .map(|it| Vec::from_iter(it.into_iter().flatten()))
    };
    assert_eq!(cores(with([nic("tcp").cores([4, 5, 6, 4])])), [vec![4], vec![4, 5, 6]]);
    assert_eq!(cores(with([nic("shm,tcp").cores([4, 5])])), [[4], [5]]);
    assert_eq!(cores(with([nic("shm,tcp").cores([4, 5, 6])])), [[4, 6], [5, 6]]);
    assert_eq!(cores(with([nic("mlx5_0,shm").cores([4, 5, 6])])), [vec![5, 6], vec![4]]);
    let by_key = with([nic("tcp"), nic("mlx5_0")]).set("core", "4-7").unwrap();
    assert_eq!(cores(by_key), [vec![4], vec![4, 6, 7]]);
    let inline = model.layout(with([nic("tcp").cores([4, 5])]).drive(Drive::Inline)).unwrap();
    assert_eq!(inline.tcp_pollers, [0]);
    fails(model.layout(with([nic("tcp").cores(0..17)])), ErrorKind::Config, "at most 16");
}

#[test]
fn with_no_nic_there_is_one_poller_and_a_reason() {
    let mut model = Model::cloud(1, 1);
    let only_shm = model.layout(with([nic("mlx5_0").core(2)]).transport(Transport::Shm)).unwrap();
    assert_eq!((cores_of(&only_shm), only_shm.nics.len()), (vec![2], 0));
    model.nics[0].ports[0].state = PortState::Init;
    let layout = model.layout(with([nic("gpu:0").core(3)])).unwrap();
    assert_eq!(cores_of(&layout), [3]);
    assert!(layout.no_nic.unwrap().contains("subnet manager"));
    let verbs = Builder::default().transport(Transport::Verbs);
    fails(model.layout(verbs), ErrorKind::NoDevice, "subnet manager");

    let absent = || Error::new(ErrorKind::NoDevice, "list devices", "no driver");
    let bare =
        Topology::read([&model.root.path().join("no"); 2], vec![0], Err(absent()), Err(absent()));
    assert!(bare.to_string().contains("no GPU: cannot list devices: no driver"));
    assert_eq!(bare.select(&nic("cpu:0")).unwrap(), []);
    fails(bare.select(&nic("gpu:0")), ErrorKind::NoDevice, "no driver");
}

#[test]
fn the_tightest_quota_counts_and_spinners_beyond_it_get_a_warning() {
    let model = Model::cloud(0, 2);
    let warnings = |idle| model.layout(Builder::default().idle(idle)).unwrap().warnings;
    model.write("proc/self/cgroup", "0::/pod/app");
    model.write("sys/fs/cgroup/pod/app/cpu.max", "max 100000");
    assert_eq!((model.topology().cpu_quota_cores, warnings(Idle::Spin).len()), (None, 0));
    model.write("sys/fs/cgroup/pod/cpu.max", "150000 100000");
    assert!(warnings(Idle::Spin)[0].contains("CPU quota (1.5)"));
    assert!(warnings(Idle::Sleep).is_empty());

    model.write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/1");
    model.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
    model.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
    model.allow("1");
    assert!(matches!(&warnings(Idle::Yield)[..], [only] if only.contains("allowed set (1)")));
    model.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000");
    assert_eq!(model.topology().cpu_quota_cores, Some(0.5));
}

#[test]
fn a_pinned_thread_has_one_core_and_the_process_keeps_them_all() {
    let allowed = allowed_cores();
    let pinned = std::thread::spawn(move || {
        for &core in &allowed {
            pin_current_thread(core).unwrap();
            let status = fs::read_to_string("/proc/thread-self/status").unwrap();
            assert!(status.contains(&format!("Cpus_allowed_list:\t{core}\n")), "{status}");
            assert_eq!(allowed_cores(), allowed);
        }
        fails(pin_current_thread(usize::MAX), ErrorKind::CoreNotAllowed, "may run only on");
    });
    pinned.join().unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn auto_picks_an_active_port_on_verbs() {
    let builder = Builder::default().ignore_environment().transport(Transport::Verbs);
    let placed = builder.placement().unwrap().pollers.into_iter().flat_map(|poller| poller.nics);
    let selected = Topology::discover().select(&nic("auto")).unwrap();
    assert!(!selected.is_empty());
    assert_eq!(placed.collect::<Vec<_>>(), selected);
}

#[test]
#[ignore = "needs a GPU"]
fn the_site_of_a_gpu_follows_from_its_address_on_gpu() {
    let mut model = Model::new(2, 1);
    let address = Topology::discover().gpus[0].info.pci_address.clone();
    model.gpu(&format!("pcifffe:00/{address}"), 1);
    (0..2).for_each(|node| model.nic(&format!("pcifffe:00/fffe:0{node}:00.0"), node));
    let layout = model.layout(Builder::default()).unwrap();
    let site = layout.sites.of_gpu(0);
    assert_eq!(Vec::from_iter(layout.nics.iter().map(|nic| nic.costs.of(site))), [16, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_selector_places_a_poller_on_gpu() {
    assert!(!Topology::discover().gpus.is_empty());
    let placement = with([nic("gpu:0")]).ignore_environment().placement().unwrap();
    assert!(allowed_cores().contains(&placement.pollers[0].core.unwrap()));
}
