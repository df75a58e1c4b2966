// The slots stay as they are, but live objects would not get the new override.
//: refuse naming Square
struct Shape {
    virtual long area(long side);
    virtual long sides();
};
struct Square : Shape {
    long sides() override;
#if FIX
    long area(long side) override;
#endif
};

long Shape::area(long) { return 0; }
long Shape::sides() { return 0; }
long Square::sides() { return 4; }
#if FIX
long Square::area(long side) { return side * side; }
#endif

static Shape *volatile shape;

extern "C" void start() { shape = new Square; }
extern "C" long answer(long x) { return shape->area(x) + FIX; }
