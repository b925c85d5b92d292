// A corpus for each prompt, kept within bounds after its samples have ended.
#pragma once

#include <list>
#include <string>
#include <unordered_map>

#include "drafts/chance.h"
#include "drafts/corpus.h"

namespace kvfork {

// All that is known of one prompt in one scope. Nothing is learnt from one group for another.
struct Group {
  std::string key;
  Corpus corpus;
  ChanceModel model;
  int running = 0, ended = 0;  // Samples.
  float mean_length = 0;       // Of those that have ended.
  bool packed = true;
};

// A group that no longer runs stays as it is for a while, since a branch soon goes on. Later it is
// packed, and at last forgotten: the least recently used first.
class Memory {
 public:
  using Handle = std::list<Group>::iterator;

  // The most tokens that idle groups have, and that packed ones have.
  Memory(size_t most_idle, size_t most_packed) : idle_{most_idle}, packed_{most_packed} {}
  Memory(const Memory&) = delete;

  size_t size() const { return idle_.size + packed_.size; }

  // The caller unpacks it.
  Handle enter(const std::string& key) {
    const auto [found, is_new] = groups_.try_emplace(key);
    Handle& group = found->second;
    if (is_new) group = running_.insert(running_.end(), Group{key});
    else if (!group->running) (group->packed ? packed_ : idle_).give(group, running_);
    group->running++;
    return group;
  }

  void leave(Handle group) {
    if (--group->running) return;
    idle_.take(group, running_);
    while (idle_.size > idle_.most) {
      idle_.give(group = idle_.groups.begin(), running_);
      group->corpus.pack();
      group->packed = true;
      packed_.take(group, running_);
    }
    while (packed_.size > packed_.most) {
      packed_.give(group = packed_.groups.begin(), running_);
      groups_.erase(group->key);
      running_.erase(group);
    }
  }

 private:
  static constexpr size_t kGroupCost = 192;  // Its own memory, in tokens.

  struct Shelf {
    size_t most, size = 0;
    std::list<Group> groups;

    void take(Handle group, std::list<Group>& from) {
      size += group->corpus.size() + kGroupCost;
      groups.splice(groups.end(), from, group);
    }

    void give(Handle group, std::list<Group>& to) {
      size -= group->corpus.size() + kGroupCost;
      to.splice(to.end(), groups, group);
    }
  };

  std::list<Group> running_;
  Shelf idle_, packed_;
  std::unordered_map<std::string, Handle> groups_;
};

}  // namespace kvfork
