//! The engine's memories by id: what a peer needs to map each, and which have MRs. Any cold thread
//! may use it.

use std::any::Any;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use crate::error::Result;
use crate::gpu::{Device, IpcExport};
use crate::memory::id::{Id, Ids};
use crate::memory::region::Memory;
use crate::sync::lock;

pub(crate) struct Registry {
    tables: Mutex<Tables>,
    has_nics: bool,
    /// Shared by registrations, so that none is missed by a NIC that is being reopened.
    reopening: RwLock<()>,
}

struct Tables {
    ids: Ids,
    exportable: HashMap<Id, Exportable>,
    /// Those that a reopened NIC must be shown again.
    registered: HashMap<Id, Weak<Memory>>,
}

/// What a peer on this host needs in order to map a region.
#[derive(Clone)]
pub(crate) enum Exportable {
    Memfd(Arc<OwnedFd>, u64),
    /// An export for each segment, and what keeps their allocations alive.
    Ipc(Arc<[IpcExport]>, Hold),
    /// Segments from `cuMemMap`, whose mappings are looked up for each export.
    Vmm(Arc<Device>, Arc<[(u64, u64)]>, Hold),
}

/// A share in a memory's owner. Give it to `ControlHandle::release`, since its drop may run any code.
pub(crate) type Hold = Arc<dyn Any + Send + Sync>;

impl Registry {
    pub(super) fn new(max_regions: usize, has_nics: bool) -> Self {
        let (exportable, registered, reopening) = Default::default();
        let tables = Mutex::new(Tables { ids: Ids::new(max_regions), exportable, registered });
        Self { tables, has_nics, reopening }
    }

    /// Gives a new memory its id, unless there are `max_regions` already.
    pub fn add(&self, exportable: Option<Exportable>) -> Option<Id> {
        let mut tables = lock(&self.tables);
        let id = tables.ids.take()?;
        tables.exportable.extend(exportable.map(|exportable| (id, exportable)));
        Some(id)
    }

    /// Runs `make`, which registers a memory, while no NIC is reopened.
    pub fn register(&self, make: impl FnOnce() -> Result<Arc<Memory>>) -> Result<Arc<Memory>> {
        let _shared = self.reopening.read().unwrap_or_else(PoisonError::into_inner);
        let memory = make()?;
        if self.has_nics {
            lock(&self.tables).registered.insert(memory.id, Arc::downgrade(&memory));
        }
        Ok(memory)
    }

    /// Runs `reopen`, registers every memory on that NIC, and runs `then`, while none is added.
    pub(super) fn register_again(&self, nic: usize, reopen: impl FnOnce(), then: impl FnOnce()) {
        let _alone = self.reopening.write().unwrap_or_else(PoisonError::into_inner);
        reopen();
        let all: Vec<_> = lock(&self.tables).registered.values().cloned().collect();
        let all: Vec<_> = all.iter().filter_map(Weak::upgrade).collect();
        all.iter().for_each(|memory| memory.keeper.deregister(nic));
        for memory in all {
            memory.keeper.register_again(&memory, nic);
        }
        then();
    }

    /// Says whether a peer may have its mapping or rkeys.
    pub(super) fn remove(&self, id: Id) -> bool {
        let mut tables = lock(&self.tables);
        tables.ids.give(id);
        let exportable = tables.exportable.remove(&id);
        let was_registered = tables.registered.remove(&id).is_some();
        drop(tables);
        exportable.is_some() || was_registered
    }

    pub(super) fn exportable(&self, id: Id) -> Option<Exportable> {
        lock(&self.tables).exportable.get(&id).cloned()
    }
}
