"""What the loops of both programs are made with: waiting, pacing, threads, and outlasting a fault."""
