// The C++ half of the NIXL back end. It turns NIXL's virtual calls and libstdc++'s containers into
// the C functions of calls.rs, and keeps no state of its own. Any thread may call it.
//
// No package has NIXL's headers, so this declares the layouts that NIXL's binaries expect. They
// hold for the releases that spinlane/nixl/_loader.py lists, and only that file installs the plugin.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

// Not anonymous: a compiler that sees every use of a virtual method may leave it out.
namespace spinlane {

using std::string;
using Parameters = std::unordered_map<string, string>;
using Notifications = std::vector<std::pair<string, string>>;

// NIXL's types, each as far as it is read.

enum Status : int { SUCCESS = 0, INVALID_PARAMETER = -2, NOT_SUPPORTED = -9 };
enum Memory : int { DRAM, VRAM };
enum Operation : int { READ, WRITE };

// NIXL takes these two for pointers, and only hands them back.
using Key = uint64_t;
using Request = uint64_t;

struct InitParameters { // nixlBackendInitParams
    string agent, type;
    const Parameters *parameters;
};
struct Registration { // nixlBlobDesc
    uint64_t address, length, device;
    string blob;
};
struct Piece { // nixlMetaDesc
    uint64_t address, length, device;
    Key key;
};
struct Pieces { // nixl_meta_dlist_t
    void *vtable;
    Memory memory;
    std::vector<Piece> all;
};
struct Options { // nixlBackendOptionalArgs
    string notification;
    bool has_notification;
};

// The types of calls.rs.

struct Backend;
template <class T> struct List {
    const T *first;
    size_t length;
};
using Bytes = List<char>;
struct Parameter {
    Bytes key, value;
};

struct Calls {
    const char *(*version)();
    Backend *(*create)(Bytes agent, List<Parameter>);
    void (*destroy)(Backend *);
    Bytes (*connection_info)(Backend *);
    Status (*register_memory)(Backend *, uint64_t address, uint64_t length, Key *);
    Status (*deregister)(Backend *, Key);
    Status (*load_agent)(Backend *, Bytes agent, Bytes connection_info);
    Status (*connect)(Backend *, Bytes agent);
    Status (*remove_agent)(Backend *, Bytes agent);
    Status (*load_memory)(Backend *, Bytes agent, Key, uint64_t address);
    Status (*unload_memory)(Backend *, Key);
    Status (*prepare)(Backend *, Bytes agent, bool is_write, const List<Piece> lists[2], Request *);
    Status (*post)(Backend *, Request, const Bytes *notification);
    Status (*check)(Backend *, Request);
    Status (*release)(Backend *, Request);
    Status (*notify)(Backend *, Bytes agent, Bytes notification);
    Status (*take_notifications)(Backend *, void *, void (*deliver)(void *, Bytes, Bytes));
};

const Calls *calls;

template <class Container> List<typename Container::value_type> view(const Container &items) {
    return {items.data(), items.size()};
}

string copy(Bytes bytes) { return {bytes.first, bytes.length}; }

std::vector<Memory> memories() { return {DRAM, VRAM}; }

// nixlBackendEngine. NIXL's inline code reads the fields, and the order of the methods is the vtable.
struct Engine {
    string type;
    Parameters parameters;
    std::vector<char> telemetry_events;
    std::mutex telemetry_mutex;
    bool has_failed = false;
    string agent;
    bool has_telemetry = false;
    Backend *backend;

    Engine(const InitParameters &init, Backend *backend)
        : type(init.type), parameters(*init.parameters), agent(init.agent), backend(backend) {}

    virtual ~Engine() { calls->destroy(backend); }
    virtual bool supportsRemote() { return true; }
    virtual bool supportsLocal() { return true; }
    virtual bool supportsNotif() { return true; }
    virtual std::vector<Memory> getSupportedMems() { return memories(); }

    virtual Status registerMem(const Registration &memory, const Memory &, Key &key) {
        return calls->register_memory(backend, memory.address, memory.length, &key);
    }
    virtual Status deregisterMem(Key key) { return calls->deregister(backend, key); }
    virtual Status connect(const string &other) { return calls->connect(backend, view(other)); }
    virtual Status disconnect(const string &other) {
        return calls->remove_agent(backend, view(other));
    }
    virtual Status unloadMD(Key key) { return calls->unload_memory(backend, key); }

    virtual Status prepXfer(const Operation &operation, const Pieces &local, const Pieces &remote,
                            const string &other, Request &request, const Options *) {
        const List<Piece> lists[] = {view(local.all), view(remote.all)};
        return calls->prepare(backend, view(other), operation == WRITE, lists, &request);
    }
    virtual Status postXfer(const Operation &, const Pieces &, const Pieces &, const string &,
                            Request &request, const Options *options) {
        if (!options || !options->has_notification) return calls->post(backend, request, nullptr);
        const Bytes notification = view(options->notification);
        return calls->post(backend, request, &notification);
    }
    virtual Status checkXfer(Request request) { return calls->check(backend, request); }
    virtual Status releaseReqH(Request request) { return calls->release(backend, request); }
    virtual Status prepRemoteMemView() { return NOT_SUPPORTED; }
    virtual Status prepLocalMemView() { return NOT_SUPPORTED; }
    virtual void releaseMemView() {}

    virtual Status getPublicData(Key key, string &blob) {
        blob.assign(reinterpret_cast<const char *>(&key), sizeof key);
        return SUCCESS;
    }
    virtual Status getConnInfo(string &info) {
        info = copy(calls->connection_info(backend));
        return SUCCESS;
    }
    virtual Status loadRemoteConnInfo(const string &other, const string &info) {
        return calls->load_agent(backend, view(other), view(info));
    }
    virtual Status loadRemoteMD(const Registration &memory, const Memory &, const string &other,
                                Key &key) {
        if (memory.blob.size() != sizeof key) return INVALID_PARAMETER;
        std::memcpy(&key, memory.blob.data(), sizeof key);
        return calls->load_memory(backend, view(other), key, memory.address);
    }
    virtual Status loadLocalMD(Key own, Key &key) {
        key = own;
        return SUCCESS;
    }

    virtual Status getNotifs(Notifications &list) {
        return calls->take_notifications(backend, &list, [](void *list, Bytes from, Bytes it) noexcept {
            static_cast<Notifications *>(list)->emplace_back(copy(from), copy(it));
        });
    }
    virtual Status genNotif(const string &other, const string &notification) {
        return calls->notify(backend, view(other), view(notification));
    }
    virtual Status queryMem() { return NOT_SUPPORTED; }
    virtual Status estimateXferCost() { return NOT_SUPPORTED; }
};

static_assert(sizeof(string) == 32 && sizeof(Parameters) == 56, "NIXL uses libstdc++'s C++11 ABI");

Engine *create(const InitParameters *init) {
    std::vector<Parameter> parameters;
    for (const auto &[key, value] : *init->parameters) parameters.push_back({view(key), view(value)});
    Backend *backend = calls->create(view(init->agent), view(parameters));
    return backend ? new Engine(*init, backend) : nullptr;
}

struct Plugin { // nixlBackendPlugin
    int api_version = 1;
    Engine *(*create_engine)(const InitParameters *) = create;
    void (*destroy_engine)(Engine *) = [](Engine *engine) { delete engine; };
    const char *(*name)() = [] { return "SPINLANE"; };
    const char *(*version)() = [] { return calls->version(); };
    Parameters (*parameters)() = [] { return Parameters(); };
    std::vector<Memory> (*memory_types)() = memories;
} plugin;

// Takes nixlPluginManager's getInstance and registerBackendStaticPlugin.
extern "C" __attribute__((visibility("default"))) void
spinlane_nixl_install(const Calls *rust, void *(*manager)(),
                      void (*add)(void *manager, const string &name, Plugin *(*)())) {
    calls = rust;
    add(manager(), plugin.name(), [] { return &plugin; });
}

} // namespace spinlane
