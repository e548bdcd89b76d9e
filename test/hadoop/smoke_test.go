package hadoop
import ("testing";"os";"time")
func TestSmoke(t *testing.T){
 for _,m:=range []Mode{Plain,HA,Kerberos}{ t.Run(string(m),func(t *testing.T){
  c:=Start(t,Options{Mode:m,Bind:os.Getenv("BIND")}); s:=time.Now(); c.Put(t,"/a/b",[]byte("x")); t.Log(string(c.Get(t,"/a/b")), c.addresses, time.Since(s))
 })}
}
