//! The identifier by which the backends and NVML recognise the same card.

/// A PCI domain and bus number, unique within the machine.
pub type PciBus = u32;

/// Each domain numbers its own buses, and some clouds put every card on bus 0 of its own domain.
pub fn encode_pci_bus(domain: u32, bus_number: u32) -> PciBus {
    domain << u8::BITS | bus_number
}
