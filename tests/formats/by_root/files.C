// Writes the files of this folder, which uproot cannot write. With ROOT:
//   root -b -q files.C++
//   root -b -q -e 'gSystem->AddIncludePath("-DSWAPPED")' files.C++
#include "TClonesArray.h"
#include "TFile.h"
#include "TParticle.h"
#include "TRef.h"
#include "TTree.h"

struct Hit {
#ifdef SWAPPED
  float b, a;
#else
  float a, b;
#endif
  ClassDef(Hit, 1)
};

void hits(const char* name) {
  TFile file(name, "recreate");
  auto tree = new TTree("Events", "");
  Hit hit;
  tree->Branch("hit", &hit, 32000, 0);
  for (int i = 0; i < 3; i++) {
    hit.a = i;
    hit.b = 10 + i;
    tree->Fill();
  }
  tree->Write();
}

void odd_branches() {
  TFile file("odd_branches.root", "recreate");
  auto tree = new TTree("Events", "");
  int x, other = 9;
  float arrays[6] = {};
  auto particles = new TClonesArray("TParticle");
  tree->Branch("x", &x, "x/I");
  tree->Branch("arrays", arrays, "a[3]/F:b[3]/F");
  tree->Branch("Twice", &x, "Twice/I");
  tree->Branch("Twice", &other, "Twice/I");
  tree->Branch("Particle", &particles, 32000, 99);
  tree->Branch("Particle", &other, "Particle/I");
  for (x = 0; x < 3; x++) {
    particles->Clear();
    for (int i = 0; i < x; i++) {
      auto particle = new ((*particles)[i]) TParticle;
      particle->SetPdgCode(11 + i);
      TRef reference = particle;
    }
    tree->Fill();
  }
  tree->Write();
}

void entries_unset() {
  TFile file("entries_unset.root", "recreate");
  auto tree = new TTree("Events", "");
  int x;
  auto branch = tree->Branch("x", &x, "x/I");
  for (x = 0; x < 3; x++) branch->Fill();
  tree->Write();
}

void files() {
#ifdef SWAPPED
  hits("hit_ba.root");
#else
  hits("hit_ab.root");
  odd_branches();
  entries_unset();
#endif
}
