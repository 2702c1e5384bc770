// Values to and from Python, as MessagePack.
//
// A struct with FIELDS reads from a tuple in their order, or from a mapping by their names, where
// it takes only the keys that it knows. An enum reads from the names that `names_of` gives it.
#pragma once

#include <bit>
#include <memory>
#include <string_view>
#include <type_traits>

#include "basics.hpp"

template <class T>
concept Record = requires(T value) { value.fields(); };

// What Python holds of an object of the engine's: the address of one of these.
using Handle = std::shared_ptr<void>;

template <Record T>
const vector<std::string_view>& field_names() {
    static const auto names = [] {
        vector<std::string_view> found;
        for (std::string_view rest = T::field_names; !rest.empty();) {
            found.push_back(rest.substr(0, rest.find(',')));
            rest.remove_prefix(min(found.back().size() + 2, rest.size()));
        }
        return found;
    }();
    return names;
}

class Reader {
public:
    explicit Reader(std::string_view bytes) : rest_(bytes) {}

    template <class T>
    T read() {
        T value{};
        take(value);
        return value;
    }

private:
    enum class Type { Nil, Whole, Real, Text, Array, Map };
    struct Item {
        Type type;
        Int number = 0;  // a whole number, the bits of a real one, or a count of members
        std::string_view text = {};
    };
    std::string_view rest_;

    std::string_view bytes(std::size_t count) {
        if (count > rest_.size()) throw std::logic_error("a message is cut short");
        auto taken = rest_.substr(0, count);
        rest_.remove_prefix(count);
        return taken;
    }
    Int big_endian(int count) {
        std::uint64_t value = 0;
        for (char byte : bytes(count)) value = value << 8 | static_cast<std::uint8_t>(byte);
        return static_cast<Int>(value);
    }
    Item next() {
        Int tag = big_endian(1);
        if (tag < 0x80 || tag >= 0xE0) return {Type::Whole, static_cast<std::int8_t>(tag)};
        if (tag < 0xA0) return {tag < 0x90 ? Type::Map : Type::Array, tag & 15};
        if (tag < 0xC0) return {Type::Text, 0, bytes(tag & 31)};
        if (tag == 0xC0) return {Type::Nil};
        if (tag < 0xC4) return {Type::Whole, tag & 1};
        if (tag < 0xC7) return {Type::Text, 0, bytes(big_endian(1 << (tag - 0xC4)))};
        if (tag == 0xCB) return {Type::Real, big_endian(8)};
        if (tag < 0xCC) throw std::logic_error("a message has a type that the engine lacks");
        if (tag < 0xD0) return {Type::Whole, big_endian(1 << (tag - 0xCC))};
        if (tag < 0xD4) {
            int count = 1 << (tag - 0xD0), spare_bits = 64 - 8 * count;
            return {Type::Whole, big_endian(count) << spare_bits >> spare_bits};
        }
        if (tag < 0xD9) throw std::logic_error("a message has a type that the engine lacks");
        if (tag < 0xDC) return {Type::Text, 0, bytes(big_endian(1 << (tag - 0xD9)))};
        return {tag < 0xDE ? Type::Array : Type::Map, big_endian(tag & 1 ? 4 : 2)};
    }
    Item next(Type type) {
        Item item = next();
        if (item.type != type) throw std::logic_error("a message has a value of the wrong type");
        return item;
    }
    void expect_members(Int count) {
        if (next(Type::Array).number != count)
            throw std::logic_error("a message has a tuple of the wrong length");
    }
    void skip() {
        Item item = next();
        Int members = item.type == Type::Map ? 2 : item.type == Type::Array;
        for (Int left = members * item.number; left > 0; --left) skip();
    }
    bool skips_nil() { return rest_.starts_with('\xC0') && (skip(), true); }

    void take(Int& value) { value = next(Type::Whole).number; }
    void take(bool& value) { value = next(Type::Whole).number; }
    void take(std::string& value) { value = next(Type::Text).text; }
    void take(double& value) {
        if (rest_.starts_with('\xCB'))
            value = std::bit_cast<double>(next().number);
        else
            value = static_cast<double>(read<Int>());
    }
    template <class T>
        requires std::is_enum_v<T>
    void take(T& value) {
        auto names = names_of(value);
        auto found = std::find(names.begin(), names.end(), next(Type::Text).text);
        if (found == names.end()) throw std::logic_error("a message has an unknown name");
        value = static_cast<T>(found - names.begin());
    }
    template <class T>
    void take(optional<T>& value) {
        if (!skips_nil()) take(value.emplace());
    }
    template <class T>
    void take(std::shared_ptr<T>& value) {
        if (!skips_nil()) value = std::static_pointer_cast<T>(*std::bit_cast<Handle*>(address()));
    }
    template <class T>
    void take(const T*& value) {
        value = read<std::shared_ptr<T>>().get();
    }
    template <class T>
    void take(vector<T>& values) {
        values.resize(next(Type::Array).number);
        for (T& each : values) take(each);
    }
    template <class T, std::size_t N>
    void take(array<T, N>& values) {
        expect_members(N);
        for (T& each : values) take(each);
    }
    template <class... T>
    void take(std::tuple<T...>& values) {
        expect_members(sizeof...(T));
        std::apply([&](auto&... each) { (take(each), ...); }, values);
    }
    template <Record T>
    void take(T& value) {
        auto fields = value.fields();
        Reader before = *this;
        Item item = next();
        if (item.type != Type::Map) return (*this = before).take(fields);
        for (Int left = item.number; left > 0; --left) {
            auto key = next(Type::Text).text;
            auto name = field_names<T>().begin();
            auto takes = [&](auto& field) { return *name++ == key && (take(field), true); };
            if (!std::apply([&](auto&... each) { return (takes(each) || ...); }, fields)) skip();
        }
    }
    std::uintptr_t address() { return static_cast<std::uintptr_t>(read<Int>()); }
};

class Writer {
public:
    template <class T>
    static std::string bytes_of(const T& value) {
        Writer writer;
        writer.put(value);
        return std::move(writer.bytes_);
    }

private:
    std::string bytes_;

    void tagged(int tag, std::uint64_t value, int count) {
        bytes_ += static_cast<char>(tag);
        while (count--) bytes_ += static_cast<char>(value >> 8 * count);
    }
    void members(std::size_t count) {
        count < 16 ? tagged(0x90 + count, 0, 0) : tagged(0xDD, count, 4);
    }

    void put(Int value) {
        value >= 0 && value < 0x80 ? tagged(value, 0, 0) : tagged(0xD3, value, 8);
    }
    void put(bool value) { tagged(0xC2 + value, 0, 0); }
    void put(double value) { tagged(0xCB, std::bit_cast<std::uint64_t>(value), 8); }
    void put(std::nullopt_t) { tagged(0xC0, 0, 0); }
    void put(std::string_view text) { tagged(0xDB, text.size(), 4), bytes_ += text; }
    void put(const std::string& data) { tagged(0xC6, data.size(), 4), bytes_ += data; }
    template <class T>
        requires std::is_enum_v<T>
    void put(T value) {
        put(std::string_view(names_of(value)[static_cast<int>(value)]));
    }
    template <class T>
    void put(const optional<T>& value) {
        value ? put(*value) : put(nullopt);
    }
    template <class T>
    void put(const std::shared_ptr<T>& value) {
        put(static_cast<Int>(std::bit_cast<std::uintptr_t>(new Handle(value))));
    }
    template <Record T>
    void put(const T*) {  // Python has it already
        put(nullopt);
    }
    template <class T>
    void put(const vector<T>& values) {
        members(values.size());
        for (const T& each : values) put(each);
    }
    template <class T, std::size_t N>
    void put(const array<T, N>& values) {
        members(N);
        for (const T& each : values) put(each);
    }
    template <class... T>
    void put(const std::tuple<T...>& values) {
        members(sizeof...(T));
        std::apply([&](const auto&... each) { (put(each), ...); }, values);
    }
    template <Record T>
    void put(const T& value) {
        if constexpr (requires { T::is_mapping; }) {
            auto name = field_names<T>().begin();
            tagged(0xDE, field_names<T>().size(), 2);
            std::apply([&](const auto&... each) { ((put(*name++), put(each)), ...); },
                       value.fields());
        } else {
            put(value.fields());
        }
    }
};

// The Python caller, who knows the back ends and users' own Parts. It answers into `answer`.
struct Host {
    void (*question)(const char* bytes, Int size);
    optional<std::string> answer;
};
struct HostFailed {};  // Python has the exception, and raises it once the engine has unwound
inline thread_local Host* current_host = nullptr;

// Runs Python's signal handlers. If one raises, as that of Ctrl-C does, so does the engine's call.
inline int (*check_signals)() = nullptr;
inline void heed_signals() {
    if (check_signals()) throw HostFailed{};
}

template <class Answer, class... Arguments>
Answer ask(std::string_view method, const Arguments&... arguments) {
    std::string question = Writer::bytes_of(std::tie(method, arguments...));
    current_host->answer.reset();
    heed_signals();  // or a handler would run as the host is entered, where nothing can catch it
    current_host->question(question.data(), length(question));
    if (!current_host->answer) throw HostFailed{};
    return Reader(*current_host->answer).read<Answer>();
}
