// A cluster's barrier, and access to the smem of its other CTAs.

#pragma once

#include "mbarrier.cuh"

// Of all the cluster's threads that have not exited.
INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the smem of CTA `rank`.
INLINE u32 address_in_cta(const void *own, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(smem_address(own)), "r"(rank));
  return address;
}

INLINE void arrive_in_cta(Mbarrier &barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(&barrier, rank))
               : "memory");
}

// Stores a word in CTA `rank`, whose barrier must expect its bytes.
INLINE void store_async(u32 *to, u32 rank, u32 word, Mbarrier &done) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   address_in_cta(to, rank)),
               "r"(word), "r"(address_in_cta(&done, rank))
               : "memory");
}
